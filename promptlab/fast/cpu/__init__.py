"""Optimizations that only a CPU needs."""
