"""The tuned CPU back end: Numba kernels on one pool of threads."""
