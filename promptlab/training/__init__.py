"""The supervised training loop, its callbacks and its checkpoints."""
