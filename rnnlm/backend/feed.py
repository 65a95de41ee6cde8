"""Small arrays that the host fills before each run of a program, sent to the device in one copy."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from rnnlm.backend.program import Array

if TYPE_CHECKING:
    from rnnlm.backend.plain import Backend

Fields = dict[str, tuple[tuple[int, int], Any]]  # name: (shape, dtype)

_ALIGNMENT = 64


class Feed:
    """Write to `host[name]`, call `send`, and programs that run afterwards see it in `device[name]`."""

    def __init__(self, backend: "Backend", fields: Fields) -> None:
        spans, end = {}, 0
        for name, (shape, dtype) in fields.items():
            size = math.prod(shape) * np.dtype(dtype).itemsize
            spans[name] = slice(end, end + size)
            end += size + -size % _ALIGNMENT

        def views(memory: Array) -> dict[str, Array]:
            return {
                name: memory[spans[name]].view(dtype).reshape(shape)
                for name, (shape, dtype) in fields.items()
            }

        staging = np.zeros(end, np.uint8)
        received, self.send = backend.channel(staging)
        self.host: dict[str, np.ndarray] = views(staging)
        self.device: dict[str, Array] = views(received)
