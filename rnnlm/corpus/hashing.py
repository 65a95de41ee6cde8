"""Scrambling arrays of 64-bit integers."""

import numpy as np


def mix_bits(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: one to one on uint64, with every output bit depending on every input bit."""
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31
