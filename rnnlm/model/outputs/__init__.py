"""Output layers: the full, class-factored and sampled softmax."""
