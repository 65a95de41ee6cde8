"""Launches kernels/persistent.cu, under the plan that is fastest on this card."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rnnlm.arithmetic import ceil_div
from rnnlm.backend import cache, recurrence
from rnnlm.backend.cuda import source
from rnnlm.backend.cuda.plans import Plan
from rnnlm.backend.program import Array

if TYPE_CHECKING:
    from rnnlm.backend.cuda.backend import CudaBackend

TIMINGS = 8


@dataclass
class Persistent:
    """One pass of a layer over a window. `matrices` are in the kernel's order, the exchanged one first."""

    backend: "CudaBackend"
    layer: recurrence.Recurrence
    is_backward: bool
    formula: str
    matrices: list[Array]
    writes: list[Array]

    @classmethod
    def forward(cls, backend: "CudaBackend", layer: recurrence.Recurrence) -> "Persistent":
        cell = layer.cell
        integers = (True, True) + (False,) * ((2 + cell.gate_sets) * cell.gates + cell.states)
        formula = source.formula_source(recurrence.forward_formula(cell, layer.saved is not None), integers)
        saved = layer.saved or [None]
        matrices = [layer.previous, layer.weight, layer.keep, layer.from_input, saved[-1], layer.output]
        writes = [layer.previous, *saved, layer.output, *layer.state]
        return cls(backend, layer, False, formula, matrices + layer.biases + layer.state, writes)

    @classmethod
    def backward(
        cls, backend: "CudaBackend", layer: recurrence.Recurrence, d_output: Array, d_gates: list[Array]
    ) -> "Persistent":
        integers = (True,) + (False,) * (2 + layer.cell.states + layer.cell.saved)
        formula = source.formula_source(recurrence.backward_formula(layer.cell), integers)
        assert layer.saved
        matrices = [d_gates[-1], layer.weight, layer.keep, layer.from_input, layer.saved[-1], d_output]
        matrices.append(d_gates[0])
        return cls(backend, layer, True, formula, matrices, d_gates)

    @property
    def name(self) -> str:
        return "recur backward" if self.is_backward else "recur"

    def record(self) -> bool:
        """Add the pass to the program, unless no plan fits this card."""
        plan = self._choose(self.backend.plans(self.layer, self.is_backward))
        if plan is not None:
            self._record(plan)
        return plan is not None

    def _choose(self, plans: Sequence[Plan]) -> Plan | None:
        if len(plans) < 2:
            return next(filter(self._fits, plans), None)
        key = self.backend.cache_key((self.formula, plans))
        if (index := cache.recall("plans", key)) and self._fits(plan := plans[int(index)]):
            return plan
        cache.announce_compiling("GPU")
        with ThreadPoolExecutor(8) as compilers:
            fitting = [
                plan for plan, fits in zip(plans, compilers.map(self._fits, plans), strict=True) if fits
            ]
        if not fitting:
            return None
        fastest = min(fitting, key=self._seconds)
        cache.remember("plans", key, str(plans.index(fastest)).encode())
        return fastest

    def _fits(self, plan: Plan) -> bool:
        return self.backend.driver.resident_blocks(self._kernel(plan)) >= plan.blocks

    def _seconds(self, plan: Plan) -> float:
        """Nothing is in the layer's buffers yet, so they can be timed in place."""
        with self.backend.record() as trial:
            self._record(plan)
        count = len(trial.launches)
        seconds = self.backend.driver.time_each(trial.launches * TIMINGS)
        for state in self.layer.state:
            self.backend.upload(state, 0.0)
        return min(sum(seconds[start + 1 : start + count]) for start in range(0, len(seconds), count))

    def _kernel(self, plan: Plan) -> source.Kernel:
        layer, cell = self.layer, self.layer.cell
        constants: source.Constants = {
            "THREADS": 32 * plan.warps,
            "GATE_SETS": cell.gate_sets,
            "STATES": cell.states,
            "SAVED": 0 if layer.saved is None else cell.saved,
            "ROUNDED": layer.output.dtype == source.BFLOAT16,
        }
        for key in (
            "backward",
            "size",
            "gates",
            "units",
            "split",
            "slices",
            "tiles",
            "chunks",
            "early",
            "pause",
        ):
            constants[key.upper()] = getattr(plan, key)
        kernel = source.assemble(
            self.name, "persistent.cu", constants, len(self.matrices), self.formula, plan.shared_bytes
        )
        return replace(kernel, cluster=plan.split, cooperative=True)

    def _record(self, plan: Plan) -> None:
        backend, layer, exchange = self.backend, self.layer, self.matrices[0]
        with backend.side_stream():
            blocks = ceil_div(len(exchange) * ceil_div(exchange.shape[1], 8), 256)
            backend.start(
                "mark unwritten", "unwritten.cu", {"THREADS": 256}, blocks, [exchange], [], exchange.shape
            )
        share = plan.groups * plan.group_sequences
        for first in range(0, layer.sequences, share):
            numbers = (
                layer.steps,
                layer.sequences,
                first,
                min(first + share, layer.sequences),
                plan.group_sequences,
            )
            backend.enqueue(self.name, self._kernel(plan), plan.blocks, self.matrices, numbers, self.writes)
