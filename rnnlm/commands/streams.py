"""The standard streams of a batch job, which may be closed, lose their reader or fill their disk."""

import io
import os
import signal
import sys
from typing import Any, TextIO


class _LossyFile(io.FileIO):
    def write(self, content: Any) -> int:
        try:
            written = super().write(content)
        except OSError:
            written = None
        return len(content) if written is None else written


def _lossy(stream: TextIO) -> TextIO:
    file = _LossyFile(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(file, stream.encoding, "backslashreplace", write_through=True)


def prepare_streams() -> None:
    """No command fails for want of standard error, and each ends quietly under `| head`."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            # This takes the free descriptor, which would otherwise go to a file of the run.
            descriptor = os.open(os.devnull, os.O_RDWR)
            setattr(sys, name, os.fdopen(descriptor, mode, encoding="utf-8", closefd=False))
    sys.stderr = _lossy(sys.stderr)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)


def outlive_output() -> None:
    """Go on when nobody reads standard output any more. A run's results are in its directory too."""
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    if (original := sys.__stdout__) and sys.stdout is original:
        sys.stdout = _lossy(original)
