"""The whole distribution of the next unit, a step at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from rnnlm.decoding.pool import Slot, StatePool
from rnnlm.errors import InputError


@dataclass(frozen=True)
class State:
    """The recurrent state of some hypotheses. `state[rows]` picks, repeats or reorders them."""

    slots: Sequence[Slot]

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, rows: ArrayLike | slice) -> "State":
        if isinstance(rows, slice):
            return State(self.slots[rows])
        rows = np.asarray(rows)
        picked = np.atleast_1d(np.arange(len(self))[rows]).tolist() if rows.size else []
        return State([self.slots[row] for row in picked])

    @staticmethod
    def join(states: Sequence["State"]) -> "State":
        """The hypotheses of several states, one after another."""
        return State([slot for state in states for slot in state.slots])


def start(pool: StatePool) -> tuple[np.ndarray, State]:
    return pool.ask(pool.output.distribution, [pool.start]), State([Slot(pool, pool.start)])


def step(pool: StatePool, ids: ArrayLike, state: State) -> tuple[np.ndarray, State]:
    array = np.array(ids, ndmin=1, copy=None)
    units = array.tolist()
    if array.shape != (len(state.slots),) or (units and array.dtype.kind not in "iu"):
        raise InputError(f"step needs one word id for each of the state's {len(state)} hypotheses")
    if units and not 0 <= min(units) <= max(units) < pool.output.size:
        raise InputError(f"word ids must be from 0 to {len(pool.vocabulary) - 1}")
    sources = [slot.number for slot in state.slots if slot.pool is pool]
    if len(sources) < len(units):
        raise InputError("this state comes from another model")
    slots, logprobs = pool.step(pool.output.distribution, sources, units)
    return logprobs, State([Slot(pool, number) for number in slots])
