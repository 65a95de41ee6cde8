"""Turns Python functions into cached machine code that the runner can call."""

import ctypes
import functools
import hashlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types

from rnnlm.backend.cpu.machine import FEATURE_LIST, PANEL, WIDTH
from rnnlm.files import cache_directory, source_digest, write_atomically

# kernel(address of its arguments, this thread's number, the number of threads)
KernelFunction = Callable[[int, int, int], None]

helper = numba.njit(
    forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False
)
routine = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)


def _directory() -> Path:
    # Numba does not notice edits to other files, and jobs on unlike processors may share a cache.
    target = repr((FEATURE_LIST, WIDTH, PANEL, numba.config.CPU_NAME, numba.__version__, sys.version))
    return cache_directory(
        f"cpu/{source_digest('backend/cpu')}-{hashlib.sha256(target.encode()).hexdigest()[:8]}"
    )


@functools.cache
def compiled(function: KernelFunction) -> Any:
    """The result has the code's `address`, and `ctypes` to call it by."""
    users_choice, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_directory())
    try:
        signature = types.void(types.int64, types.int64, types.int64)
        return numba.cfunc(signature, cache=True, error_model="numpy", _nrt=False)(function)
    finally:
        numba.config.CACHE_DIR = users_choice


@functools.cache
def callable_without_gil(function: KernelFunction) -> KernelFunction:
    return ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)(compiled(function).address)


@functools.cache
def from_source(source: str) -> KernelFunction:
    """The function `kernel` of generated source. It goes through a file because Numba caches only those."""
    name = "rnnlm_kernel_" + hashlib.sha256(source.encode()).hexdigest()[:20]
    path = _directory() / f"{name}.py"
    if not path.exists():
        write_atomically(path, source.encode())
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.kernel
