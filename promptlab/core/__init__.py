"""Errors, devices, batching, paths, progress, storage, cache keys and migrations. Every other package uses these."""
