"""Ways to spread a recurrent layer over a GPU's multiprocessors, for kernels/persistent.cu."""

import functools
import itertools
from collections import Counter
from dataclasses import dataclass, replace

from rnnlm.arithmetic import ceil_div, round_up

# Microseconds for one step of the product-and-formula path, to which a plan's estimate is compared.
STEPWISE_COST = 7.0
WORTH_TIMING_FROM = 160  # units


@dataclass(frozen=True)
class Plan:
    size: int
    gates: int
    sequences: int
    backward: bool
    units: int  # for each block
    warps: int
    split: int  # blocks in a cluster, which share the depth
    groups: int  # copies of the weights, each with its own sequences
    launches: int  # one after another, each with its own sequences
    early: bool = False
    pause: bool = False

    @property
    def slices(self) -> int:
        return round_up(ceil_div(self.size, self.units), self.split)

    @property
    def blocks(self) -> int:
        return self.slices * self.groups

    @property
    def group_sequences(self) -> int:
        return ceil_div(self.sequences, self.groups * self.launches)

    @property
    def tiles(self) -> int:
        return ceil_div(self.group_sequences, 8)

    @property
    def rows(self) -> int:
        return self.units * (self.split if self.backward else self.gates)

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.rows, 16)

    @property
    def block_chunks(self) -> int:
        return ceil_div(self.size * (self.gates if self.backward else 1), 32 * self.split)

    @property
    def chunks(self) -> int:
        return ceil_div(self.block_chunks, self.warps)

    @property
    def shared_bytes(self) -> int:
        sums = 2 * self.warps * 8 * (self.row_tiles * 16 + 4) * 4
        return sums + (2 * self.tiles * self.split * 8 * self.units * 8 if self.split > 1 else 0)

    @property
    def spilled(self) -> int:
        """Roughly how many of a thread's values find no register."""
        registers = (8 * self.row_tiles + 4) * self.chunks + 4 * self.row_tiles + 44
        return max(0, registers - min(255, 2048 // round_up(self.warps, 4)))

    def fits(self, multiprocessors: int) -> bool:
        return (
            self.blocks <= multiprocessors
            and self.tiles * ceil_div(self.units, 4) <= self.warps
            and self.spilled <= (36 if self.backward else 0)
            and self.shared_bytes <= 96 * 1024
            and self.group_sequences * (self.groups * self.launches - 1) < self.sequences
        )

    @property
    def cost(self) -> float:
        """Microseconds a step, roughly."""
        kilobytes = self.block_chunks * 64 * min(8, self.group_sequences) / 1024
        tile = 0.25 + 0.012 * kilobytes + 0.002 * self.row_tiles * self.chunks * round_up(self.warps, 4)
        tile += 0.25 * (self.split > 1) + 0.005 * self.warps + 0.01 * self.spilled
        return self.launches * max(0.7 + tile, self.tiles * tile) + 0.001 * self.blocks


@functools.cache
def plans(
    size: int, gates: int, sequences: int, backward: bool, multiprocessors: int, clusters: bool
) -> list[Plan]:
    """Those that fit and beat the step-by-step path, the most promising first."""
    splits = (1, 2, 4) if backward and clusters else (1,)
    tiles = ceil_div(sequences, 8)
    found = []
    for units, warps, split, launches in itertools.product(
        range(4, 65, 4), (4, 8, 12, 16), splits, (1, 2, 3)
    ):
        for groups in range(1, min(tiles, multiprocessors // ceil_div(size, units)) + 1):
            plan = Plan(
                size,
                gates,
                sequences,
                backward,
                units,
                warps,
                split,
                groups,
                launches,
                early=groups * launches < tiles,
            )
            if plan.fits(multiprocessors) and plan.cost < STEPWISE_COST:
                found.append(plan)
    return sorted(found, key=lambda plan: plan.cost) if size > 1 else []


def shortlist(ranked: list[Plan]) -> list[Plan]:
    """The few to time: the best of each arrangement, since the estimate is no judge between arrangements."""
    seen: Counter[tuple[int, int, int]] = Counter()
    chosen = []
    for plan in ranked:
        arrangement = plan.split, plan.groups, plan.launches
        seen[arrangement] += 1
        if seen[arrangement] <= 3 and plan.cost < 1.7 * ranked[0].cost:
            chosen.append(plan)
    if not chosen or chosen[0].size < WORTH_TIMING_FROM:
        return chosen[:1]
    return [variant for plan in chosen[:12] for variant in (plan, replace(plan, early=False, pause=True))]
