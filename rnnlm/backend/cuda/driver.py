"""What the back end asks of a real GPU, through CuPy: compile, launch, capture, copy."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rnnlm.backend.cuda import source
from rnnlm.backend.cuda.cublas import Cublas, Gemm
from rnnlm.backend.cuda.launch import launch_kernel, resident_clusters
from rnnlm.backend.program import Array, Launch

NVRTC_OPTIONS = ("--std=c++17",)
WORKSPACE_BYTES = 32 << 20
# The host may run this many uploads ahead of the GPU, and checks on it twice in each round.
UPLOAD_SLOTS = 32


class Driver:
    def __init__(self, cupy: Any, number: int) -> None:
        self.xp = cupy
        self._device = cupy.cuda.Device(number)
        self.activate()
        properties = cupy.cuda.runtime.getDeviceProperties(number)
        self.name = f"cuda:{number} ({properties['name'].decode()})"
        self.capability: int = 10 * properties["major"] + properties["minor"]
        self.multiprocessors: int = properties["multiProcessorCount"]
        self.memory_bytes: int = properties["totalGlobalMem"]
        self._cublas = Cublas()
        versions = cupy.cuda.runtime.driverGetVersion(), self._cublas.version, cupy.__version__
        self.fingerprint = repr((properties["name"], self.multiprocessors, versions))
        self.compiled = functools.cache(self._compile)

    def activate(self) -> None:
        """The current device belongs to the thread, and another model may have changed it."""
        self._device.use()

    def address(self, array: Array) -> int:
        return array.data.ptr

    def _compile(self, kernel: source.Kernel) -> Any:
        function = self.xp.RawKernel(source.read("device.cuh") + kernel.source, kernel.name, NVRTC_OPTIONS)
        try:
            function.compile()
        except OSError:  # the cache's disk has filled up
            os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
            function.compile()
        if kernel.shared_bytes > 48 << 10:
            function.max_dynamic_shared_size_bytes = kernel.shared_bytes
        return function

    def resident_blocks(self, kernel: source.Kernel) -> int:
        """How many blocks can run at once."""
        self.activate()  # this may be a compiler's thread
        function = self.compiled(kernel).kernel.ptr
        if kernel.cluster == 1:
            occupancy = self.xp.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor
            return self.multiprocessors * occupancy(function, kernel.threads, kernel.shared_bytes)
        return resident_clusters(function, kernel) * kernel.cluster

    def launcher(self, kernel: source.Kernel, blocks: int, arguments: bytes) -> Callable[[], None]:
        function = self.compiled(kernel).kernel.ptr
        return lambda: launch_kernel(
            function, kernel, blocks, arguments, self.xp.cuda.get_current_stream().ptr
        )

    def multiply(self, gemm: Gemm, workspace: Array) -> None:
        self._cublas.enqueue(
            gemm, self.xp.cuda.get_current_stream().ptr, workspace.data.ptr, workspace.nbytes
        )

    def capture(self, launches: Sequence[Launch], waits: Sequence[Sequence[int]]) -> Callable[[], None]:
        """Return a function that replays the launches as one graph."""
        cuda = self.xp.cuda
        main = cuda.Stream(non_blocking=True)
        streams = {launch.branch: cuda.Stream(non_blocking=True) for launch in launches} | {0: main}
        awaited = set(itertools.chain(*waits))
        ended: dict[int, Any] = {}

        def mark(stream: Any) -> Any:
            return stream.record(cuda.Event(disable_timing=True))

        main.begin_capture()
        start = mark(main)
        branches = [stream for stream in streams.values() if stream is not main]
        for stream in branches:
            stream.wait_event(start)
        for index, launch in enumerate(launches):
            with streams[launch.branch] as stream:
                for earlier in waits[index]:
                    stream.wait_event(ended[earlier])
                launch.work.enqueue()
                if index in awaited:
                    ended[index] = mark(stream)
        for stream in branches:
            main.wait_event(mark(stream))
        return main.end_capture().launch

    def time_each(self, launches: Sequence[Launch]) -> list[float]:
        cuda = self.xp.cuda
        marks = [cuda.get_current_stream().record()]
        for launch in launches:
            launch.work.enqueue()
            marks.append(cuda.get_current_stream().record())
        marks[-1].synchronize()
        return [cuda.get_elapsed_time(start, end) / 1000 for start, end in itertools.pairwise(marks)]

    def channel(self, staging: np.ndarray) -> tuple[Array, Callable[[], None]]:
        cuda, size, half = self.xp.cuda, staging.size, UPLOAD_SLOTS // 2
        received = self.xp.zeros(size, np.uint8)
        pinned = cuda.alloc_pinned_memory(UPLOAD_SLOTS * size)
        slots = np.frombuffer(pinned, np.uint8, UPLOAD_SLOTS * size).reshape(UPLOAD_SLOTS, size)
        copied = [cuda.Event(disable_timing=True) for _ in range(2)]
        turns = itertools.cycle(range(UPLOAD_SLOTS))

        def send() -> None:
            self.activate()
            slot, stream = next(turns), cuda.get_current_stream()
            if slot % half == 0:
                copied[slot // half].synchronize()
            slots[slot] = staging
            received.data.copy_from_host_async(pinned.ptr + slot * size, size, stream)
            if slot % half == half - 1:
                copied[slot // half].record(stream)

        return received, send

    def synchronize(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()
