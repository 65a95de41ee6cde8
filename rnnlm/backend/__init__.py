"""Arrays and kernels. Outside this package, a device is only a name."""

import logging

from rnnlm.backend import cuda
from rnnlm.backend.plain import Backend
from rnnlm.errors import InputError, RnnlmError
from rnnlm.precision import PRECISIONS

log = logging.getLogger("rnnlm")


def device_names() -> list[str]:
    """The devices that this job sees. A GPU that the driver does not count is named too, to be tried."""
    return ["cpu", *(f"cuda:{number}" for number in range(cuda.gpu_count() or cuda.has_nvidia_gpu()))]


def device_of_rank(device: str, rank: int) -> str:
    """`rank` counts within a machine. A launcher may show each rank all the GPUs, or only its own."""
    if device == "cpu" or not (visible := cuda.gpu_count()):
        return device
    return f"cuda:{int(device.partition(':')[2] or 0) + rank % visible}"


def open_backend(
    device: str = "auto", precision: str = "auto", threads: int | None = None, profile: bool = False
) -> Backend:
    """Return the tuned back end for "auto", "cpu", "cuda" or "cuda:N"."""
    kind, colon, number = device.partition(":")
    if device not in ("auto", "cpu") and (kind != "cuda" or (colon and not number.isdecimal())):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {device!r}")
    if precision not in PRECISIONS:
        raise InputError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    if device != "cpu":
        if kind == "cuda":
            return cuda.open_gpu(int(number or 0), precision, profile)
        if cuda.has_nvidia_gpu():
            try:
                return cuda.open_gpu(0, precision, profile)
            except RnnlmError as error:
                log.warning("warning: passing over the GPU, and using the CPU: %s", error)
    from rnnlm.backend.cpu.backend import CpuBackend

    return CpuBackend(precision, threads)
