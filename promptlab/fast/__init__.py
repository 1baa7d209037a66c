"""Optimized forward passes, the KV cache and CUDA graphs. Each is tested equal to transformers' own call."""
