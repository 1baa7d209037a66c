"""Prompts in, texts out: sampling, decoding, and the local and API generators."""
