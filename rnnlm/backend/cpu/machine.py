"""What this processor offers, and how much of it this job was given."""

import ctypes
import os
import sys
from collections.abc import Set

from llvmlite import binding
from numba.core import codegen, config

from rnnlm.resources import core_limit

# NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override these, for Numba and for us alike.
NAME: str = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
FEATURE_LIST: str = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_FEATURES = {feature[1:] for feature in FEATURE_LIST.split(",") if feature.startswith("+")}


def _granted_amx() -> bool:
    """Linux keeps the tile registers from a process until it asks for them. It may refuse."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    arguments = map(ctypes.c_long, (arch_prctl, request_permission, tile_data))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*arguments) == 0


AMX = {"amx-bf16", "amx-int8", "avx512f"} <= _FEATURES and _granted_amx()
if not AMX:
    _FEATURES.discard("amx-bf16")
X86, AVX2 = binding.get_process_triple().startswith("x86"), "avx2" in _FEATURES
NATIVE_BFLOAT16, VNNI = "avx512bf16" in _FEATURES, "avx512vnni" in _FEATURES
WIDTH = 16 if "avx512f" in _FEATURES else 8 if "avx" in _FEATURES else 4  # floats in a register
PANEL = WIDTH * (2 if X86 and WIDTH < 16 else 4)  # columns in a product's tile of sums
# What can stay in a core's second-level cache beside the other operands, in bytes.
CACHED_BYTES = 2**20 if AMX else 2**19 if WIDTH == 16 else 2**18

# Intel's server processors. They read memory much faster from many pages at once than from one.
XEON = WIDTH == 16 and "sse4a" not in _FEATURES
# Zen 5, the first of AMD's with VP2INTERSECT, adds two registers in the cycle in which it multiplies two.
SPARE_ADDERS = {"sse4a", "avx512vp2intersect"} <= _FEATURES


def fastest_precision(features: Set[str] = _FEATURES) -> str:
    # Only AMD's processors have SSE4a. On Intel's, AVX-512 is no faster in bfloat16 than in float32.
    if {"avx512bf16", "sse4a"} <= features or "amx-bf16" in features:
        return "bfloat16"
    # These multiply 16-bit integers at twice the rate of floats. Under AVX-512 without VNNI, the additions
    # use up that gain.
    if "avx512vnni" in features or ("avx2" in features and "avx512f" not in features):
        return "int16"
    return "float32"


def fastest_step_precision(features: Set[str] = _FEATURES) -> str:
    precision = fastest_precision(features)
    return "int8" if "avx512vnni" in features or precision == "int16" else precision


# More threads than this spend longer at the barrier between two time steps than they save.
MOST_THREADS = 16


def default_threads() -> int:
    limits = [core_limit()]
    for variable in ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK", "NSLOTS"):
        if os.environ.get(variable, "").isdecimal():
            limits.append(int(os.environ[variable]))
    return max(1, min(*limits, MOST_THREADS))
