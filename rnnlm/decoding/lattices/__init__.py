"""Rescoring lattices: the search, error rates, and tuning the weights."""
