"""Defaults that the command line shows and the Python functions use. Importing this costs nothing."""

UNK_PENALTY = 10.0
ARPA_WEIGHT = 0.5
SAMPLE_LENGTH = 1000

DYNAMIC_RATE = 3e-3
DYNAMIC_DECAY = 4e-3
DYNAMIC_WINDOW = 10
DYNAMIC_EPSILON = 2e-3
DYNAMIC_BETA = 0.9999
