"""Finding and opening an NVIDIA GPU."""

import ctypes
import os
import tempfile
from pathlib import Path

from rnnlm.backend.plain import Backend
from rnnlm.errors import RnnlmError
from rnnlm.files import cache_directory

OLDEST_FOR_CUDA_13 = 75  # compute capability: a V100, a P100 or a GTX 10xx needs CUDA 12
_CAPABILITY_ATTRIBUTES = 75, 76  # CUdevice_attribute: major, minor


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


def compute_capability(number: int) -> int | None:
    """Of the GPU with this number, as 10 * major + minor."""
    if number >= gpu_count():
        return None
    library, device, digits = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(0), [ctypes.c_int(0), ctypes.c_int(0)]
    library.cuDeviceGet(ctypes.byref(device), number)
    for digit, attribute in zip(digits, _CAPABILITY_ATTRIBUTES, strict=True):
        library.cuDeviceGetAttribute(ctypes.byref(digit), attribute, device)
    return 10 * digits[0].value + digits[1].value or None


def _choose_cupy_cache() -> None:
    """CuPy checks what it reads from its cache, but fails when it cannot write there."""
    try:
        # CuPy's own choice is in the home directory, which may be read-only.
        directory = os.environ.setdefault("CUPY_CACHE_DIR", str(cache_directory("cupy")))
        Path(directory).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory) as trial:
            trial.write(bytes(4 << 20))
    except OSError:
        # Nothing will be written, but CuPy still wants a directory that exists.
        os.environ.update(CUPY_CACHE_IN_MEMORY="1", CUPY_CACHE_DIR=os.sep)


def open_gpu(number: int, precision: str, profile: bool = False) -> Backend:
    major = driver_major()
    if major is None or major < 12:
        raise RnnlmError(
            "no NVIDIA driver for CUDA 12 or later was found: install one, or use device = 'cpu'"
        )
    old_card = (compute_capability(number) or OLDEST_FOR_CUDA_13) < OLDEST_FOR_CUDA_13
    install = f"run pip install '.[cuda{12 if old_card else min(major, 13)}]' in rnnlm's source directory"
    _choose_cupy_cache()
    try:
        import cupy
    except ImportError as error:
        raise RnnlmError(
            f"CuPy is missing or does not load ({str(error).strip()[:200]}): {install}"
        ) from error
    if old_card and cupy.cuda.runtime.runtimeGetVersion() >= 13000:
        raise RnnlmError(
            f"CUDA 13 cannot compile for cuda:{number}, whose compute capability is below 7.5: "
            f"run pip uninstall cupy-cuda13x, then {install}"
        )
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
