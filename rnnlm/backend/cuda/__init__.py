"""Finding and opening an NVIDIA GPU."""

import ctypes
import os
from pathlib import Path

from rnnlm.backend.plain import Backend
from rnnlm.errors import RnnlmError
from rnnlm.files import cache_directory


def has_nvidia_gpu() -> bool:
    """Whether this job seems to have been given a GPU, usable or not."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    return not hidden and (
        any(Path("/dev").glob("nvidia[0-9]*")) or (Path("/dev/dxg").exists() and bool(driver_major()))
    )


def driver_major() -> int | None:
    """The newest major CUDA version that the NVIDIA driver supports, or None without a driver."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int(0)
    library.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


def gpu_count() -> int:
    """How many GPUs this job sees. It asks the driver, so it needs no CuPy."""
    if not has_nvidia_gpu() or driver_major() is None:
        return 0
    library, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(0)
    return 0 if library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count)) else count.value


def open_gpu(number: int, precision: str, profile: bool = False) -> Backend:
    major = driver_major()
    if major is None or major < 12:
        raise RnnlmError(
            "no NVIDIA driver for CUDA 12 or later was found: install one, or use device = 'cpu'"
        )
    install = f"run pip install '.[cuda{min(major, 13)}]' in rnnlm's source directory"
    # CuPy's own choice is in the home directory, which may be read-only.
    os.environ.setdefault("CUPY_CACHE_DIR", str(cache_directory("cupy")))
    try:
        import cupy
    except ImportError as error:
        raise RnnlmError(
            f"CuPy is missing or does not load ({str(error).strip()[:200]}): {install}"
        ) from error
    from rnnlm.backend.cuda.backend import CudaBackend
    from rnnlm.backend.cuda.driver import Driver

    try:
        count = cupy.cuda.runtime.getDeviceCount()
        if number >= count:
            raise RnnlmError(f"there is no device cuda:{number}: this job sees {count}, numbered from cuda:0")
        return CudaBackend(Driver(cupy, number), precision, profile)
    except (RuntimeError, OSError, MemoryError) as error:
        raise RnnlmError(
            f"CuPy cannot use cuda:{number} ({str(error).strip()[:200]}): check that nvidia-smi shows "
            f"it free and that CUDA_VISIBLE_DEVICES allows it, or {install}"
        ) from error
