"""Launches kernels/small_product.cu. In a time loop, cuBLAS takes longer to start than to multiply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rnnlm.arithmetic import ceil_div
from rnnlm.backend.cuda.program import span
from rnnlm.backend.cuda.source import BFLOAT16, Constants, assemble
from rnnlm.backend.program import Array

if TYPE_CHECKING:
    from rnnlm.backend.cuda.backend import CudaBackend

# Each tile of 8 rows reads all the weights.
MOST_WEIGHTS_READ = 2**21
MOST_DEPTH = 4096


@dataclass(frozen=True)
class SmallProduct:
    backend: "CudaBackend"
    out: Array
    a: Array
    b: Array
    accumulate: bool

    @property
    def suits(self) -> bool:
        return (
            self.a.dtype == BFLOAT16
            and ceil_div(len(self.a), 8) * self.b.size <= MOST_WEIGHTS_READ
            and min(self.b.shape) > 1
            and len(self.b) <= MOST_DEPTH
        )

    def can_go_on_to(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> bool:
        """Whether the thread that has an element of the product can also apply a formula at that place."""
        (a_start, a_end), own = self._span(self.a), self._span(self.out)
        written, read = ([*map(self._span, arrays)] for arrays in (outputs, inputs))
        return (
            outputs[0].shape == self.out.shape
            and all(end <= a_start or a_end <= start for start, end in written)
            and all(x == own or x[1] <= own[0] or own[1] <= x[0] for x in written + read)
        )

    def record(
        self,
        constants: Constants | None = None,
        outputs: Sequence[Array] = (),
        inputs: Sequence[Array] = (),
        formula: str = "",
    ) -> None:
        (rows, columns), depth = self.out.shape, len(self.b)
        warps, transposed = min(max(ceil_div(depth, 128), 4), 16), self.b.strides[1] != self.b.itemsize
        constants = (constants or {}) | {
            "THREADS": 32 * warps,
            "WIDTH": 1,
            "DEPTH": depth,
            "TRANSPOSED": transposed,
            "ACCUMULATE": self.accumulate,
            "ROUNDED_PRODUCT": self.out.dtype == BFLOAT16,
        }
        matrices = [*outputs, *inputs, self.out, self.a, self.b.T if transposed else self.b]
        kernel = assemble("matmul", "small_product.cu", constants, len(matrices), formula, warps * 640)
        blocks = ceil_div(rows, 8) * ceil_div(columns, 16)
        self.backend.enqueue("matmul", kernel, blocks, matrices, (rows, columns), [*outputs, self.out])

    def _span(self, array: Array) -> tuple[int, int]:
        return span(array, self.backend.driver.address)
