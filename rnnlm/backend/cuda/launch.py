"""cuLaunchKernelEx through ctypes. CuPy's own launch cannot be both cooperative and in clusters."""

import ctypes
import functools

from rnnlm.backend.cuda.source import Kernel
from rnnlm.errors import RnnlmError

_COOPERATIVE, _CLUSTER_DIMENSION = 2, 4


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_uint * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _config(kernel: Kernel, blocks: int, stream: int, cooperative: bool) -> _Config:
    attributes = [_Attribute(_COOPERATIVE, (1,))] if cooperative else []
    if kernel.cluster > 1:
        attributes.append(_Attribute(_CLUSTER_DIMENSION, (kernel.cluster, 1, 1)))
    array = (_Attribute * 2)(*attributes)
    return _Config(
        (blocks, 1, 1), (kernel.threads, 1, 1), kernel.shared_bytes, stream, array, len(attributes)
    )


def launch_kernel(function: int, kernel: Kernel, blocks: int, arguments: bytes, stream: int) -> None:
    config = _config(kernel, blocks, stream, kernel.cooperative)
    status = _library().cuLaunchKernelEx(
        ctypes.byref(config), ctypes.c_void_p(function), (ctypes.c_char_p * 1)(arguments), None
    )
    if status:
        raise RnnlmError(
            f"launching {kernel.name} failed with CUDA error {status}: use another device, and report this"
        )


def resident_clusters(function: int, kernel: Kernel) -> int:
    """0 where the card, or this share of it, cannot run the kernel's clusters."""
    count, config = ctypes.c_int(0), _config(kernel, kernel.cluster, 0, cooperative=False)
    _library().cuOccupancyMaxActiveClusters(
        ctypes.byref(count), ctypes.c_void_p(function), ctypes.byref(config)
    )
    return count.value
