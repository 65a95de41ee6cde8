"""Defaults that the command line shows and the Python functions use. Importing this costs nothing."""

UNK_PENALTY = 10.0
ARPA_WEIGHT = 0.5
SAMPLE_LENGTH = 1000

ACOUSTIC_SCALE = 0.1
LATTICE_LM_WEIGHT = 0.5
LATTICE_STATES = 16
LATTICE_ORDER = 4

CACHE_SIZE = 2000
CACHE_SHARPNESS = 12.0
DYNAMIC_DECAY = 4e-3
DYNAMIC_WINDOW = 10
