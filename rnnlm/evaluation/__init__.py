"""Perplexity, for validation, the final test and `rnnlm eval`."""
