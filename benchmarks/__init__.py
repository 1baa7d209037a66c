"""Speed and quality beside the peers. docs/speed.md explains the method."""
