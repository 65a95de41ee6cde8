"""Assembles each kernel's CUDA C: its constants, its formula and the text in kernels/."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from rnnlm.backend.formula import Trace

KERNELS = Path(__file__).with_name("kernels")


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str  # to follow device.cuh
    threads: int
    shared_bytes: int
    cluster: int = 1
    cooperative: bool = False  # its blocks wait for each other, so all must be resident at once


@functools.cache
def read(file: str) -> str:
    return (KERNELS / file).read_text(encoding="utf-8")


def formula_source(traced: Trace, integer_inputs: tuple[bool, ...]) -> str:
    lines = [
        f"const auto x{i} = {f'__float_as_uint(x[{i}])' if integer else f'x[{i}]'};"
        for i, integer in enumerate(integer_inputs)
    ]
    lines += [f"const auto {name} = {expression};" for name, expression in traced.statements]
    lines += [f"y[{i}] = {result};" for i, result in enumerate(traced.results)]
    return (
        "namespace traced {\nDEVICE void formula(const float* x, float* y) {\n  "
        + "\n  ".join(lines)
        + "\n}\n}\n"
    )


def assemble(file: str, name: str, constants: dict[str, int | str], formula: str = "") -> tuple[str, str]:
    """Return the kernel's symbol and its source."""
    symbol = "rnnlm_" + re.sub(r"\W", "_", name)
    defines = "".join(
        f"#define {key} {value if isinstance(value, str) else int(value)}\n"
        for key, value in (constants | {"NAME": symbol}).items()
    )
    return symbol, defines + read("common.cuh") + formula + read(file)
