"""cuLaunchKernelEx through ctypes. CuPy's own launch cannot be both cooperative and in clusters."""

import ctypes
import functools
import weakref

from rnnlm.backend.cuda.source import Kernel
from rnnlm.errors import RnnlmError

_COOPERATIVE, _CLUSTER_DIMENSION = 2, 4
PRIORITY = 0
PDL = RECEIVE = int(__import__("os").environ.get("FAST", 0))
_USE_NODE_PRIORITY = 8
_NON_PORTABLE_CLUSTER_SIZE = 14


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
    if PDL > cooperative:
        attributes.append(_Attribute(6, (1,)))
    array = (_Attribute * 3)(*attributes)
    return _Config(
        (blocks, 1, 1), (kernel.threads, 1, 1), kernel.shared_bytes, stream, array, len(attributes)
    )


def launch_kernel(function: int, kernel: Kernel, blocks: int, arguments: bytes, stream: int) -> None:
    config = _config(kernel, blocks, stream, kernel.cooperative)
    status = _library().cuLaunchKernelEx(
        ctypes.byref(config), ctypes.c_void_p(function), (ctypes.c_char_p * 1)(arguments), None
    )
    _check(status, kernel.name)


def _check(status: int, launched: str) -> None:
    if status:
        raise RnnlmError(
            f"launching {launched} failed with CUDA error {status}: use another device, and report this"
        )


class GraphByPriority:
    """A graph whose kernels keep the priorities of the streams that they were captured on."""

    def __init__(self, graph: int) -> None:
        self._handle, flags = ctypes.c_void_p(), ctypes.c_uint64(_USE_NODE_PRIORITY)
        instantiate = _library().cuGraphInstantiateWithFlags
        _check(instantiate(ctypes.byref(self._handle), ctypes.c_void_p(graph), flags), "a graph")
        weakref.finalize(self, _library().cuGraphExecDestroy, self._handle).atexit = False

    def __call__(self, stream: int) -> None:
        _check(_library().cuGraphLaunch(self._handle, ctypes.c_void_p(stream)), "a graph")


def allow_large_clusters(function: int) -> None:
    """Of more than 8 blocks. A card without them refuses, and then has room for none."""
    _library().cuFuncSetAttribute(ctypes.c_void_p(function), _NON_PORTABLE_CLUSTER_SIZE, 1)


def resident_clusters(function: int, kernel: Kernel) -> int:
    """0 where the card, or this share of it, cannot run the kernel's clusters."""
    count, config = ctypes.c_int(0), _config(kernel, kernel.cluster, 0, cooperative=False)
    _library().cuOccupancyMaxActiveClusters(
        ctypes.byref(count), ctypes.c_void_p(function), ctypes.byref(config)
    )
    return count.value
