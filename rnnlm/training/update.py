"""Records what follows the backward pass: clipping, the optimiser's update and weight averaging."""

import functools

from rnnlm.backend.formula import Formula, Value, multiply, same, sqrt, square, where
from rnnlm.backend.program import Array
from rnnlm.model.parameters import Arena, Gradients, Kind, Weights
from rnnlm.training.optimizers import Optimizer


def _clipped(gradient: Value, squared_norm: Value, clip: Value) -> Value:
    scale = clip / (sqrt(squared_norm) + 1e-6)
    return gradient * where(scale >= 1, 1.0, scale)


@functools.cache
def _update_formula(rule: Formula, rounding: bool) -> Formula:
    def update(
        squared_norm: Value, clip: Value, weight: Value, gradient: Value, *others: Value
    ) -> tuple[Value, ...]:
        results = rule(weight, _clipped(gradient, squared_norm, clip), *others)
        return (*results, results[0]) if rounding else results

    return update


def _row_step(squared_norm: Value, clip: Value, gradient: Value, rate: Value) -> Value:
    return 0 - rate * _clipped(gradient, squared_norm, clip)


def average(mean: Value, weight: Value, share: Value) -> Value:
    return mean + share * (weight - mean)


def _squared_norm(gradients: Gradients, dense: Array) -> Array:
    backend = gradients.backend
    parts = backend.zeros(len(dense) + sum(len(ids) for ids, _ in gradients.table_rows.values()), 1)
    start = len(dense)
    for name, (ids, rows) in gradients.table_rows.items():
        # A word's gradient is the sum of its rows, so its squared norm is that sum times each of them.
        sums = backend.zeros(*rows.shape)
        with backend.side_stream():
            backend.scatter(gradients[name], ids, rows)
            backend.gather(sums, gradients[name], ids)
            backend.sum(multiply, 1, parts[start : start + len(ids)], sums, rows)
        start += len(ids)
    backend.sum(square, 1, parts[: len(dense)], dense)
    total = backend.zeros(1, 1)
    backend.sum(same, 1, total, parts.T)
    return total


def record_update(
    weights: Weights,
    gradients: Gradients,
    moments: list[Arena],
    optimizer: Optimizer,
    clip: float,
    settings: list[Array],
) -> None:
    """`clip` bounds the gradient's global norm, unless it is 0."""
    backend = weights.backend
    last: Kind = "matrix" if gradients.sparse else "table"
    norm = _squared_norm(gradients, gradients.span("vector", last)) if clip else backend.constant(0.0)
    clipping = norm, backend.constant(clip or 1.0)
    for name, (ids, rows) in gradients.table_rows.items():
        steps = backend.zeros(*rows.shape)
        with backend.side_stream():
            backend.map(_row_step, steps, *clipping, rows, settings[0])
            backend.scatter(weights[name], ids, steps, accumulate=True)
    groups: list[tuple[Kind, Kind, float]] = [("vector", last, optimizer.weight_decay)]
    if not optimizer.decays_vectors:
        groups = [("vector", "vector", 0.0), ("matrix", last, optimizer.weight_decay)]
    rounded = [] if weights.operands is weights else [weights.operands]
    formula = _update_formula(optimizer.rule, bool(rounded))
    for first, last, decay in groups:
        outputs = [arena.span(first, last) for arena in (weights, *moments, *rounded)]
        inputs = [arena.span(first, last) for arena in (weights, gradients, *moments)]
        backend.map(formula, outputs, *clipping, *inputs, backend.constant(decay), *settings)
