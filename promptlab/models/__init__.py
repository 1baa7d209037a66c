"""Loading, tokenization, and one typed wrapper for each model family: causal, masked and sequence-to-sequence."""
