"""Ways to spread a recurrent layer over a GPU's multiprocessors, for the persistent kernels."""

import functools
import itertools
from collections import Counter
from dataclasses import dataclass, replace

from rnnlm.arithmetic import ceil_div, round_up

# Microseconds for one step of the product-and-formula path, to which a plan's estimate is compared.
STEPWISE_COST = 7.0
WORTH_TIMING_FROM = 160  # units
LARGEST_CLUSTER, MOST_CLUSTER_TILES = 16, 3
MOST_SHARED_BYTES = 227 * 1024  # on the cards that have clusters
_CONSTANTS = "backward", "size", "gates", "units", "slices", "tiles", "chunks"


def _registers(warps: int) -> int:
    """For each thread of a block that has a multiprocessor to itself."""
    return min(255, 2048 // round_up(warps, 4))


@dataclass(frozen=True)
class ClusterPlan:
    """For kernels/persistent_cluster.cu."""

    size: int
    gates: int
    sequences: int
    backward: bool
    units: int  # for each block
    tiles: int  # of 8 sequences, for each cluster
    shares: int = 1  # forward: warps that share the depth
    slack: int = 0

    file = "persistent_cluster.cu"
    constants = (*_CONSTANTS, "row_tiles", "spilled_fragments")

    @property
    def slices(self) -> int:
        return ceil_div(self.size, self.units)

    @property
    def cluster(self) -> int:
        return self.slices

    @property
    def blocks(self) -> int:
        return self.slices * ceil_div(self.sequences, 8 * self.tiles)

    @property
    def warps(self) -> int:
        return self.units // 4

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.slices, 4) if self.backward else self.shares

    @property
    def chunks(self) -> int:
        return ceil_div((self.gates if self.backward else self.slices) * self.units, 32 * self.shares)

    @property
    def spilled_fragments(self) -> int:
        """Of a warp's weights, those that go to shared memory. A fragment takes 8 of a thread's registers."""
        free = _registers(self.warps) - 48 - 20 * self.tiles
        return max(0, self.row_tiles * self.chunks - free // 8 + self.slack)

    @property
    def shared_bytes(self) -> int:
        operands = 1024 * self.shares * self.chunks
        sums = 128 * (self.units + 1) * self.shares + 16 * self.units
        others = 64 * self.slices * self.units if self.backward else sums
        return self.tiles * (operands + others + 16) + 1024 * self.warps * self.spilled_fragments


@dataclass(frozen=True)
class GridPlan:
    """For kernels/persistent_grid.cu."""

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

    file = "persistent_grid.cu"
    constants = (*_CONSTANTS, "split", "early", "pause")

    @property
    def cluster(self) -> int:
        return self.split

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
        return max(0, registers - _registers(self.warps))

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


@dataclass(frozen=True)
class RolesPlan(GridPlan):
    file = "persistent_roles.cu"
    constants = (*GridPlan.constants, "product_warps", "spilled_fragments", "fetch_marks")
    fetch_marks = True

    @property
    def product_warps(self) -> int:
        return self.warps - self.units // 4

    @property
    def rows(self) -> int:
        return self.units * self.split * (1 if self.backward else self.gates)

    @property
    def chunks(self) -> int:
        return ceil_div(self.block_chunks, self.product_warps)

    @property
    def spilled_fragments(self) -> int:
        operands = 4 * self.chunks * (2 if self.early == 2 else 1)
        free = _registers(self.warps) // 8 * 8 - 18 - operands - max(16, 4 * self.row_tiles)
        return max(0, self.row_tiles * self.chunks - free // 8)

    @property
    def shared_bytes(self) -> int:
        sums = 2 * self.product_warps * 8 * (self.row_tiles * 16 + 4) * 4
        terms = 128 * self.rows * (self.split > 1)
        return sums + terms + 1024 * self.product_warps * self.spilled_fragments

    def fits(self, multiprocessors: int) -> bool:
        return (
            self.blocks <= multiprocessors
            and 2 <= self.product_warps
            and self.chunks * (self.product_warps - 1) < self.block_chunks
            and 24 + 20 * self.tiles <= _registers(self.warps)
            and 2 * self.spilled_fragments < self.row_tiles * self.chunks
            and self.shared_bytes <= 200 * 1024
            and self.group_sequences * (self.groups * self.launches - 1) < self.sequences
        )

    @property
    def cost(self) -> float:
        kilobytes = self.block_chunks * 64 * min(8, self.group_sequences) / 1024
        products = 0.002 * self.row_tiles * self.chunks * round_up(self.product_warps, 4)
        products += 0.012 * kilobytes + 0.005 * self.spilled_fragments * self.product_warps
        cells = 0.2 + 0.25 * (self.split > 1) + 0.0002 * self.rows * self.product_warps
        chain = 0.7 + products + cells
        return self.launches * max(chain, self.tiles * max(0.2 + products, cells)) + 0.001 * self.blocks


@functools.cache
def roles_plans(size, gates, sequences, backward, multiprocessors):
    tiles, found = ceil_div(sequences, 8), []
    for units, warps, split in itertools.product(
        range(4, 41, 4), range(3, 17), (1, 2, 4, 8) if backward else (1, 2)
    ):
        for groups in range(1, min(tiles, multiprocessors // ceil_div(size, units)) + 1):
            plan = RolesPlan(size, gates, sequences, backward, units, warps, split, groups, 1)
            if plan.fits(multiprocessors):
                found.append(plan)
    found.sort(key=lambda plan: plan.cost)
    seen, chosen = Counter(), []
    for plan in found:
        seen[plan.split, plan.groups] += 1
        seen[plan.split, plan.groups, plan.units] += 1
        if seen[plan.split, plan.groups, plan.units] > 2:
            seen[plan.split, plan.groups] -= 1
        elif seen[plan.split, plan.groups] <= 4 and plan.cost < 1.7 * found[0].cost:
            chosen.append(plan)
    variants = [
        variant
        for plan in chosen[:14]
        for variant in (
            [replace(plan, early=1), replace(plan, early=2)]
            if plan.tiles > 1
            else [replace(plan, pause=True)]
        )
        + [plan]
    ]
    return [plan for plan in variants if plan.fits(multiprocessors)]


Plan = ClusterPlan | GridPlan


def cluster_plans(
    size: int, gates: int, sequences: int, backward: bool, multiprocessors: int
) -> list[ClusterPlan]:
    found = (
        ClusterPlan(size, gates, sequences, backward, units, tiles, shares)
        for tiles in range(1, min(MOST_CLUSTER_TILES, ceil_div(sequences, 8)) + 1)
        for units in (16, 32, 48)
        for shares in ((1,) if backward else (1, 2, 3, 4))
        if units // 4 % shares == 0
    )
    return [
        replace(plan, slack=slack)
        for plan in found
        for slack in ((-1, 0, 1) if plan.spilled_fragments else (0,))
        if 2 <= plan.slices <= LARGEST_CLUSTER
        and plan.blocks <= multiprocessors
        and replace(plan, slack=slack).shared_bytes <= MOST_SHARED_BYTES
        and (plan.tiles == 1 or plan.slices * ceil_div(sequences, 8 * plan.tiles - 8) > multiprocessors * 0.7)
    ]


@functools.cache
def grid_plans(
    size: int, gates: int, sequences: int, backward: bool, multiprocessors: int, clusters: bool
) -> list[GridPlan]:
    """Those that fit and beat the step-by-step path, the most promising first."""
    splits = (1, 2, 4) if backward and clusters else (1,)
    tiles = ceil_div(sequences, 8)
    found = []
    for units, warps, split, launches in itertools.product(
        range(4, 65, 4), (4, 8, 12, 16), splits, (1, 2, 3)
    ):
        for groups in range(1, min(tiles, multiprocessors // ceil_div(size, units)) + 1):
            plan = GridPlan(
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


def shortlist(ranked: list[GridPlan]) -> list[GridPlan]:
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
