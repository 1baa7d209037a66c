"""The studies, one file for each method."""
