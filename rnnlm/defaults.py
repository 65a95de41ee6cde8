"""Defaults that the command line shows and the Python functions use. Importing this costs nothing."""

UNK_PENALTY = 10.0
ARPA_WEIGHT = 0.5
SAMPLE_LENGTH = 1000

CACHE_SIZE = 2000
CACHE_SHARPNESS = 12.0
DYNAMIC_DECAY = 4e-3
DYNAMIC_WINDOW = 10
