"""What this processor offers, and how much of it this job was given."""

import os

from numba.core import codegen, config

from rnnlm.resources import core_limit

# NUMBA_CPU_FEATURES overrides these, for Numba and for us alike.
FEATURE_LIST: str = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_FEATURES = {feature[1:] for feature in FEATURE_LIST.split(",") if feature.startswith("+")}

X86 = "sse2" in _FEATURES
NATIVE_BFLOAT16 = "avx512bf16" in _FEATURES
# AVX2 multiplies 16-bit integers at twice the rate of floats. Under AVX-512 the additions use up that gain.
FAST_INT16 = "avx2" in _FEATURES and "avx512f" not in _FEATURES
WIDTH = 16 if "avx512f" in _FEATURES else 8 if "avx" in _FEATURES else 4  # floats in a register
PANEL = WIDTH * (2 if X86 and WIDTH < 16 else 4)  # columns in a product's tile of sums
FASTEST_PRECISION = "bfloat16" if NATIVE_BFLOAT16 else "int16" if FAST_INT16 else "float32"

# More threads than this spend longer at the barrier between two time steps than they save.
MOST_THREADS = 16


def default_threads() -> int:
    limits = [core_limit()]
    for variable in ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK", "NSLOTS"):
        if os.environ.get(variable, "").isdecimal():
            limits.append(int(os.environ[variable]))
    return max(1, min(*limits, MOST_THREADS))
