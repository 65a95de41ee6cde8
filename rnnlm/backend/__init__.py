"""Arrays and kernels. Nothing outside this package knows which device it is on."""

import logging

from rnnlm.backend.plain import Backend
from rnnlm.errors import InputError, RnnlmError
from rnnlm.precision import PRECISIONS

log = logging.getLogger("rnnlm")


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
        from rnnlm.backend.cuda import has_nvidia_gpu, open_gpu

        if kind == "cuda":
            return open_gpu(int(number or 0), precision, profile)
        if has_nvidia_gpu():
            try:
                return open_gpu(0, precision, profile)
            except RnnlmError as error:
                log.warning("warning: passing over the GPU, and using the CPU: %s", error)
    from rnnlm.backend.cpu.backend import CpuBackend

    return CpuBackend(precision, threads)
