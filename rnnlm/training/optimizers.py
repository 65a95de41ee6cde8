"""What follows the backward pass: clipping, the update of the weights, and their average."""

import functools
import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from rnnlm.backend.feed import Feed
from rnnlm.backend.formula import Formula, Value, same, sqrt, square, where
from rnnlm.config.schema import TrainSettings
from rnnlm.model.parameters import Arena, Weights
from rnnlm.training.sparse import (
    MOST_MISSED_STEPS,
    MissedSteps,
    SparseGradients,
    catch_up_formula,
    feed_fields,
)

ADAM_EPSILON = 1e-8
SECTION = "(update)"


class Rule:
    """How one weight moves."""

    formula: Formula  # (weight, gradient, *moments, weight decay, *settings) -> (weight, *moments)
    moments = 0
    weight_decay = 0.0
    decays_vectors = True  # biases and gains
    skips_rows = True  # whether a step without a gradient is linear, so that it can be made up later

    def settings(self, step: int, lrate: float) -> tuple[float, ...]:
        """The formula's last arguments for a step, counted from 1."""
        raise NotImplementedError

    @staticmethod
    def idle_state(weight: Value, *moments: Value) -> tuple[Value, ...]:
        """The weight, its moments, and whatever else makes a step without a gradient linear."""
        return weight, *moments

    def idle_matrix(self, step: int, lrate: float) -> list[list[float]]:
        """What a step without a gradient multiplies the idle state by."""
        raise NotImplementedError


def _sgd(weight: Value, gradient: Value, decay: Value, rate: Value) -> tuple[Value, ...]:
    return (weight - rate * (gradient + decay * weight),)


def _momentum(
    weight: Value, gradient: Value, velocity: Value, decay: Value, rate: Value, kept: Value
) -> tuple[Value, ...]:
    velocity = kept * velocity + (gradient + decay * weight)
    return weight - rate * velocity, velocity


class Sgd(Rule):
    def __init__(self, momentum: float = 0.0, weight_decay: float = 0.0) -> None:
        self.momentum, self.weight_decay = momentum, weight_decay
        self.formula, self.moments = (_momentum, 1) if momentum else (_sgd, 0)

    def settings(self, step: int, lrate: float) -> tuple[float, ...]:
        return (lrate, self.momentum) if self.momentum else (lrate,)

    def idle_matrix(self, step: int, lrate: float) -> list[list[float]]:
        shrink = 1 - lrate * self.weight_decay
        if not self.momentum:
            return [[shrink]]
        return [[shrink, -lrate * self.momentum], [self.weight_decay, self.momentum]]


def _adamw(
    weight: Value, gradient: Value, mean: Value, power: Value, decay: Value, *settings: Value
) -> tuple[Value, ...]:
    rate, mean_share, power_share, stride, power_scale = settings
    mean = mean + mean_share * (gradient - mean)
    power = power + power_share * (gradient * gradient - power)
    weight = weight - rate * decay * weight - stride * mean / (sqrt(power * power_scale) + ADAM_EPSILON)
    return weight, mean, power


class AdamW(Rule):
    moments = 2
    decays_vectors = False

    def __init__(self, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0.0) -> None:
        self.betas, self.weight_decay = betas, weight_decay
        self.formula = _adamw

    def settings(self, step: int, lrate: float) -> tuple[float, ...]:
        first, second = self.betas
        return lrate, 1 - first, 1 - second, lrate / (1 - first**step), 1 / (1 - second**step)

    @staticmethod
    def idle_state(weight: Value, *moments: Value) -> tuple[Value, ...]:
        mean, power = moments
        return weight, mean, power, mean / (sqrt(power) + ADAM_EPSILON)

    def idle_matrix(self, step: int, lrate: float) -> list[list[float]]:
        # Exact but for epsilon, which shrinks with the root of the second moment here.
        first, second = self.betas
        fading = first / math.sqrt(second) if first * first < second else first
        stride = lrate * math.sqrt(1 - second**step) / (1 - first**step)
        return [
            [1 - lrate * self.weight_decay, 0, 0, -stride * fading],
            [0, first, 0, 0],
            [0, 0, second, 0],
            [0, 0, 0, fading],
        ]


def _adam(
    weight: Value, gradient: Value, mean: Value, power: Value, decay: Value, *settings: Value
) -> tuple[Value, ...]:
    return _adamw(weight, gradient + decay * weight, mean, power, 0.0, *settings)


class Adam(AdamW):
    """Its weight decay is an L2 penalty, which is added to the gradient."""

    def __init__(self, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0.0) -> None:
        super().__init__(betas, weight_decay)
        self.formula, self.skips_rows = _adam, not weight_decay


def build_rule(train: TrainSettings) -> Rule:
    if train.optimizer != "sgd":
        return {"adam": Adam, "adamw": AdamW}[train.optimizer](train.betas, train.weight_decay)
    return Sgd(train.momentum, train.weight_decay)


@functools.cache
def _update_formula(rule: Formula, averaging: bool, rounding: bool) -> Formula:
    def update(
        scale: Value, share: Value, gradient: Value, weight: Value, *others: Value
    ) -> tuple[Value, ...]:
        """`others` are the average, if there is one, and the rule's last arguments."""
        weight, *moments = rule(weight, scale * gradient, *others[averaging:])
        average = [others[0] + share * (weight - others[0])] if averaging else []
        return weight, *average, *moments, *[weight] * rounding

    return update


def _clipping_scale(squared_norm: Value, limit: Value) -> Value:
    scale = limit / (sqrt(squared_norm) + 1e-6)
    return where(scale >= 1, 1.0, scale)


class Optimizer:
    """`catch_up`, `clip` and `update` add to the program being recorded. `prepare` precedes each run of it.

    `capacities` has the most rows that a step uses of each table.
    """

    def __init__(
        self, weights: Weights, capacities: Mapping[str, int], rule: Rule, max_norm: float, averaging: bool
    ) -> None:
        backend, tensors = weights.backend, weights.tensors
        self._backend, self.weights, self.rule, self.max_norm = backend, weights, rule, max_norm
        self.moments = [Arena(backend, tensors) for _ in range(rule.moments)]
        self.average = Weights(backend, tensors) if averaging else None
        self.steps = self.averaged_steps = 0
        self._averages: list[Arena] = [] if self.average is None else [self.average]
        self._rounded: list[Arena] = [] if weights.operands is weights else [weights.operands]
        self._scale = backend.array(np.ones((1, 1)))

        table_sizes = {name: tensors[name].shape[0] for name in capacities if rule.skips_rows}
        self._missed = MissedSteps(self._idle_matrix(1, 1e-3, 0.5), table_sizes)
        fields = feed_fields(capacities) | {"settings": ((1 + len(rule.settings(1, 0.0)), 1), backend.real)}
        if self._missed.matter:
            fields["missed"] = (1 + MOST_MISSED_STEPS, len(self._missed.entries)), backend.real
        self._feed = Feed(backend, fields)
        self.gradients = SparseGradients(backend, tensors, self._feed)
        with backend.record() as self._catching_up:
            self.catch_up()

    def catch_up(self) -> None:
        """Bring the rows that the batch uses through the steps that they have missed."""
        if not self._missed.matter:
            return
        backend, entries = self._backend, self._missed.entries
        formula = catch_up_formula(self.rule.idle_state, entries, bool(self._averages), bool(self._rounded))
        arenas = [self.weights, *self.moments, *self._averages]
        with backend.section(SECTION):
            for name, table in self.gradients.tables.items():
                factors = backend.zeros(table.capacity, len(entries))
                backend.map(
                    same, factors, table.rows_of(self._feed.device["missed"], table.device("last_steps"))
                )
                rows = [table.rows_of(arena[name]) for arena in arenas + self._rounded]
                backend.map(
                    formula, rows, *(factors[:, k : k + 1] for k in range(len(entries))), *rows[: len(arenas)]
                )

    def clip(self) -> None:
        """Bound the gradient's global norm."""
        if not self.max_norm:
            return
        backend, dense, tables = self._backend, self.gradients.flat, self.gradients.tables.values()
        parts, squared_norm = backend.zeros(len(dense) + len(tables), 1), backend.zeros(1, 1)
        with backend.section(SECTION):
            for place, table in enumerate(tables, len(dense)):
                by_column = backend.zeros(1, table.width)
                with backend.side_stream():
                    backend.sum(square, 0, by_column, table.used_gradient())
                    backend.sum(same, 1, parts[place : place + 1], by_column)
            backend.sum(square, 1, parts[: len(dense)], dense)
            backend.sum(same, 1, squared_norm, parts.T)
            backend.map(_clipping_scale, self._scale, squared_norm, backend.constant(self.max_norm))

    def update(self) -> None:
        """Move the weights and their average in one pass. Of a table, only the batch's rows."""
        backend, decay = self._backend, self.rule.weight_decay
        share, *settings = (row[None] for row in self._feed.device["settings"])
        formula = _update_formula(self.rule.formula, bool(self._averages), bool(self._rounded))
        state = [self.weights, *self._averages, *self.moments]

        def move(gradient: Any, outputs: list[Any], decay: float) -> None:
            inputs = outputs[: len(state)]
            backend.map(
                formula, outputs, self._scale, share, gradient, *inputs, backend.constant(decay), *settings
            )

        with backend.section(SECTION):
            for name, table in self.gradients.tables.items():
                with backend.side_stream():
                    move(
                        table.gradient, [table.rows_of(arena[name]) for arena in state + self._rounded], decay
                    )
            for kind in ("vector", "matrix"):
                if len(gradient := self.gradients.span(kind)):
                    decays = kind == "matrix" or self.rule.decays_vectors
                    with backend.side_stream() if kind == "vector" else nullcontext():
                        move(gradient, [arena.span(kind) for arena in state + self._rounded], decay * decays)

    def prepare(self, rows: Mapping[str, np.ndarray], lrate: float, average_share: float = 0.0) -> None:
        """For a step on these rows of each table. The average spans about `average_share` of its steps."""
        if self._missed.latest == MOST_MISSED_STEPS:
            self.catch_up_all()
        self.steps += 1
        self.averaged_steps += average_share > 0
        share = 1 / max(1.0, average_share * self.averaged_steps) if average_share else 0.0
        self._feed.host["settings"][:, 0] = share, *self.rule.settings(self.steps, lrate)
        self._send(rows)
        if self._missed.matter:
            self._missed.add_step(self._idle_matrix(self.steps, lrate, share), rows)

    def catch_up_all(self) -> None:
        """Bring every row of the tables up to date, at once."""
        missed, tables = self._missed, self.gradients.tables
        if not missed.latest:
            return
        stale = {name: np.flatnonzero(missed.last_steps[name] != missed.latest) for name in tables}
        while any(map(len, stale.values())):
            self._send({name: ids[: tables[name].capacity] for name, ids in stale.items()})
            self._catching_up.run()
            stale = {name: ids[tables[name].capacity :] for name, ids in stale.items()}
        missed.reset()

    def current_weights(self) -> Weights:
        """The weights to validate and save, ready for use: the average, once there is one."""
        self.catch_up_all()
        weights = self.average if self.average is not None and self.averaged_steps else self.weights
        weights.refresh()
        return weights

    def snapshot(self, copy: bool = True) -> dict[str, np.ndarray]:
        arrays = {
            f"{group}/{name}": value
            for group, arena in self._arenas().items()
            for name, value in arena.download(copy).items()
        }
        return arrays | self._missed.snapshot() | {"steps": np.array([self.steps, self.averaged_steps])}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        for group, arena in self._arenas().items():
            arena.upload({name: arrays[f"{group}/{name}"] for name in arena.tensors})
        self._missed.restore(arrays)
        self.steps, self.averaged_steps = arrays["steps"].tolist()

    def _send(self, rows: Mapping[str, np.ndarray]) -> None:
        for name, ids in rows.items():
            self.gradients.tables[name].choose(ids)
        if self._missed.matter:
            with np.errstate(over="ignore"):
                self._feed.host["missed"][...] = self._missed.entries_by_last_step()
            for name, ids in rows.items():
                self.gradients.tables[name].host("last_steps")[: len(ids)] = self._missed.last_steps[name][
                    ids
                ]
        self._feed.send()

    def _arenas(self) -> dict[str, Arena]:
        arenas = {"weights": self.weights} | {f"moment{i}": moment for i, moment in enumerate(self.moments)}
        return arenas | ({} if self.average is None else {"average": self.average})

    def _idle_matrix(self, step: int, lrate: float, share: float) -> np.ndarray:
        """The rule's, with the average as a last component."""
        own = self.rule.idle_matrix(step, lrate)
        if self.average is None:
            return np.array(own)
        return np.array([*([*row, 0] for row in own), [*(share * entry for entry in own[0]), 1 - share]])
