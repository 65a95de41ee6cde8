"""Assembles each kernel's CUDA C: its constants, its formula and the text in kernels/."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rnnlm.backend.formula import Formula, Kind, Statement, trace

KERNELS = Path(__file__).with_name("kernels")
BFLOAT16 = np.uint16  # how its arrays are typed on the host
Constants = dict[str, int | str]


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


def _spell(statement: Statement) -> str:
    _, operation, operands, kind = statement
    if operation == "constant":
        return f"{operands[0]}u" if kind is Kind.WHOLE else f"as_real({operands[0]}u)"
    if operation.isidentifier():
        return f"{operation}({', '.join(operands)})"
    return f" {operation} ".join(operands)


def formula_source(
    formula: Formula, whole_inputs: tuple[bool, ...], whole_outputs: tuple[bool, ...] = ()
) -> str:
    traced = trace(formula, whole_inputs, whole_outputs)
    lines = [f"const float x{i} = x[{i}];" for i in range(len(whole_inputs))]
    lines += [f"const auto {statement.name} = {_spell(statement)};" for statement in traced.statements]
    lines += [f"y[{i}] = {result};" for i, result in enumerate(traced.results)]
    return (
        "namespace traced {\nDEVICE void formula(const float* x, float* y) {\n  "
        + "\n  ".join(lines)
        + "\n}\n}\n"
    )


def assemble(
    name: str,
    file: str,
    constants: Constants,
    matrices: int,
    formula: str = "",
    shared_bytes: int | None = None,
) -> Kernel:
    """Without `shared_bytes`, each thread has a float of shared memory."""
    symbol, threads = "rnnlm_" + re.sub(r"\W", "_", name), int(constants["THREADS"])
    constants = constants | {"NAME": symbol, "MATRICES": matrices}
    defines = "".join(
        f"#define {key} {value if isinstance(value, str) else int(value)}\n"
        for key, value in constants.items()
    )
    return Kernel(
        symbol, defines + read("common.cuh") + formula + read(file), threads, shared_bytes or 4 * threads
    )
