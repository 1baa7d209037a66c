"""Text metrics and confidence intervals."""
