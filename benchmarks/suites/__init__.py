"""One module per group of features."""
