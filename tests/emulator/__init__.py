"""Stands in for the GPU driver and for AMX, so that their kernels run on any host through g++."""

import ctypes
import functools
import hashlib
import os
import random
import subprocess
import threading
from pathlib import Path

import numpy as np

from rnnlm.backend.plain import Backend
from rnnlm.files import cache_directory

HERE = Path(__file__).parent
_thread = threading.local()


def _library(text, optimise):
    header = (HERE / "device.h").read_text()
    path = cache_directory("emulator") / f"{hashlib.sha256((header + text).encode()).hexdigest()[:24]}.so"
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}")
        # A misaligned access is a fault on a GPU, and must be one here.
        flags = ["-std=c++17", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
        flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", optimise, f"-I{HERE}"]
        subprocess.run(["g++", *flags, "-x", "c++", "-", "-o", partial], input=text.encode(), check=True)
        partial.replace(path)
    return path


@functools.cache
def _scheduler():
    return ctypes.CDLL(_library((HERE / "fibres.cpp").read_text(), "-O2"), ctypes.RTLD_GLOBAL)


@functools.cache
def _entry(kernel):
    _scheduler()
    call = f'extern "C" void enter(const void* values) {{ {kernel.name}(*(const Arguments*)values); }}'
    text = f'#include "device.h"\nnamespace {{\n{kernel.source}\n}}\n{call}'
    return ctypes.CDLL(_library(text, "-O1" if kernel.cooperative else "-O0")).enter


def emulate_amx():
    """Call it before the CPU back end is imported, and with a kernel cache of its own."""
    from llvmlite import binding, ir

    from rnnlm.backend.cpu import machine

    machine.WIDTH, machine.PANEL, machine.AMX, machine.SPARE_ADDERS = 16, 64, True, False
    from rnnlm.backend.cpu import amx, simd

    binding.load_library_permanently(str(_library((HERE / "amx.cpp").read_text(), "-O2")))
    amx.emit_instruction = lambda builder, name, *operands: simd.call(
        builder,
        f"amx_{name}",
        ir.VoidType(),
        *(builder.zext(x, ir.IntType(64)) if isinstance(x.type, ir.IntType) else x for x in operands),
    )


def _matrix(factor, rows, columns, dtype):
    if factor.transposed:
        rows, columns = columns, rows
    assert factor.pitch >= columns
    size = np.dtype(dtype).itemsize
    memory = (ctypes.c_char * (((rows - 1) * factor.pitch + columns) * size)).from_address(factor.address)
    stored = np.ndarray((rows, columns), dtype, memory, strides=(factor.pitch * size, size))
    return stored.T if factor.transposed else stored


class EmulatedDriver:
    xp = np
    name = fingerprint = "an emulated GPU"
    memory_bytes = 1 << 34

    def __init__(self, capability=90, multiprocessors=8):
        self.capability, self.multiprocessors = capability, multiprocessors
        self.kernels = set()

    def activate(self):
        _thread.device = self

    def _require_current(self):
        assert getattr(_thread, "device", None) is self, "this thread's current device is another"

    def address(self, array):
        return array.ctypes.data

    def resident_blocks(self, kernel):
        return self.multiprocessors

    def launcher(self, kernel, blocks, arguments):
        self._require_current()
        self.kernels.add(kernel)
        shape = blocks, kernel.threads, kernel.shared_bytes, kernel.cluster, kernel.cooperative
        return lambda: _scheduler().launch(_entry(kernel), arguments, *shape)

    def multiply(self, gemm, workspace):
        def operand(factor, rows, columns):
            if not factor.bfloat16:
                return _matrix(factor, rows, columns, np.float32)
            return (_matrix(factor, rows, columns, np.uint16).astype(np.uint32) << 16).view(np.float32)

        with np.errstate(invalid="ignore"):
            product = operand(gemm.a, gemm.rows, gemm.depth) @ operand(gemm.b, gemm.depth, gemm.columns)
        if gemm.accumulate:
            product += operand(gemm.out, *product.shape)
        if gemm.out.bfloat16:
            product = (Backend("bfloat16")._rounded(product).view(np.uint32) >> 16).astype(np.uint16)
        _matrix(gemm.out, *product.shape, product.dtype)[...] = product

    def capture(self, launches, waits):
        """Replays in a random order that the graph's edges allow, so that a missing edge shows."""
        chooser = random.Random(0)

        def replay():
            self._require_current()
            queues, done = {}, set()
            for index, launch in enumerate(launches):
                queues.setdefault(launch.branch, []).append(index)
            rank = {branch: chooser.random() for branch in queues}
            while len(done) < len(launches):
                ready = [branch for branch, queue in queues.items() if queue and done >= set(waits[queue[0]])]
                index = queues[min(ready, key=rank.get)].pop(0)
                launches[index].work.enqueue()
                done.add(index)

        return replay

    def time_each(self, launches):
        return [0.0] * len(launches)

    def channel(self, staging):
        received = np.zeros_like(staging)
        return received, lambda: np.copyto(received, staging)

    def synchronize(self):
        self._require_current()
