"""Refusing a model that cannot fit, before the system kills the job without a word."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rnnlm.errors import InputError
from rnnlm.model.graph import Graph
from rnnlm.model.layer import Shape

_FLOAT_BYTES = 4


def require_memory(graph: Graph, shape: Shape, copies: int, device_bytes: int | None) -> None:
    """`copies` counts the weights and what else of their size a checkpoint holds. The estimate is low."""
    weights = _FLOAT_BYTES * graph.parameter_count
    # Each layer's output and its gradient. Logits are worked through in chunks.
    widths = sum(layer.size for layer in graph.layers.values() if layer is not graph.output)
    training = (copies + 1) * weights + 2 * _FLOAT_BYTES * shape.rows * widths
    snapshot = copies * weights
    if device_bytes is None:
        needs = [(training + snapshot, host_bytes(), "this job")]
    else:
        needs = [(training, device_bytes, "the device"), (snapshot, host_bytes(), "this job")]
    for needed, available, owner in needs:
        if needed > available:
            raise InputError(
                f"training {graph.parameter_count:,} parameters needs at least {needed / 2**30:,.1f} GiB of "
                f"memory, and {owner} has {available / 2**30:,.1f} GiB: lower model.hidden, model.embedding, "
                "data.vocab_size, train.batch_size or train.bptt"
            )


def host_bytes() -> int:
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def cgroup_limits(memberships: Path, root: Path) -> Iterator[int]:
    """The memory limits of this process's control group and of those above it."""
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        base, name = (root / "memory", "memory.limit_in_bytes") if controllers else (root, "memory.max")
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            with suppress(OSError, ValueError):
                yield int((base / level / name).read_text())
