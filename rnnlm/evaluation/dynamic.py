"""Dynamic evaluation (Krause et al., 2018): the model goes on learning from the text that it has scored.

The best rate differs tenfold between models, and too high a one does harm. So unless it is given, the rate
is steered as the text goes by, and the result is mixed with the static model's. Both use only what has
already been scored.
"""

import math
from dataclasses import dataclass

import numpy as np

from rnnlm import defaults
from rnnlm.backend.formula import Value, same, sqrt
from rnnlm.backend.plain import Backend
from rnnlm.errors import InputError
from rnnlm.evaluation.evaluator import Evaluator, Scores, consecutive
from rnnlm.evaluation.mixing import OnlineMixture, mix
from rnnlm.evaluation.static import StaticScorer
from rnnlm.model.graph import Graph
from rnnlm.model.layer import Phase, Shape
from rnnlm.model.network import Network, trial_batch, trial_shape, trial_values
from rnnlm.model.parameters import Arena, Gradients, Weights
from rnnlm.reader import Batch

LONGEST_WINDOW = 1000
FIRST_RATE = 3e-4
# How far one window can move the log of the rate: much at first, and then ever less, down to a floor.
FIRST_GAIN, LEAST_GAIN = 0.3, 0.01
# The mixture with the static model makes up for too high a rate, but not for too low a one.
UPWARD_DRIFT = 0.35
SLOPES_AVERAGED = 20


@dataclass(frozen=True, kw_only=True)
class Dynamic:
    """After each `window` of tokens, the weights take an RMSprop step and go `decay` of the way back.

    `weight` is the adapted model's share in a mixture with the static one. Unless given, it is 1 if `rate` is
    given, and otherwise learned from the text so far.
    """

    rate: float | None = None
    decay: float | None = None
    weight: float | None = None
    window: int = defaults.DYNAMIC_WINDOW
    epsilon: float = 2e-3
    beta: float = 0.9999

    def __post_init__(self) -> None:
        rate, decay = self.rate or 0, self.decay or 0
        if not (rate >= 0 and self.epsilon > 0 and 0 <= decay <= 1 and 0 <= self.beta < 1):
            raise InputError(f"{self}: needs rate >= 0, epsilon > 0, decay from 0 to 1 and beta below 1")
        if not 0 <= (self.weight or 0) <= 1:
            raise InputError("the weight of dynamic evaluation must be from 0 to 1")
        if not 1 <= self.window <= LONGEST_WINDOW:
            raise InputError(f"the window of dynamic evaluation must be from 1 to {LONGEST_WINDOW}")


def _rmsprop(
    weight: Value, power: Value, gradient: Value, trained: Value, *settings: Value
) -> tuple[Value, Value]:
    rate, decay, power_share, power_scale, epsilon = settings
    power = power + power_share * (gradient * gradient - power)
    step = rate * gradient / (sqrt(power * power_scale) + epsilon)
    return weight - step + decay * (trained - weight), power


def _slope(gradient: Value, weight: Value, trained: Value) -> Value:
    return gradient * (weight - trained)


class DynamicEvaluator(Evaluator):
    """Scores the windows of one text in order, and learns from each on its own copy of the weights."""

    def __init__(self, graph: Graph, trained: Weights, dynamic: Dynamic) -> None:
        backend = self._backend = trained.backend
        self._dynamic, self._steps, self._mean_square_slope = dynamic, 0, 0.0
        self.rate = FIRST_RATE if dynamic.rate is None else dynamic.rate
        weights, power = Weights(backend, graph.tensors), Arena(backend, graph.tensors)
        with backend.record() as copying:
            backend.map(same, weights.flat, trained.flat)
        copying.run()
        weights.refresh()

        gradients, fields = Gradients(backend, graph.tensors), {"settings": ((5, 1), backend.real)}
        self.network = Network(graph, weights, Phase.TEST, Shape(dynamic.window, 1), gradients, fields)
        settings = [row[None] for row in self.network.feed.device["settings"]]
        self._slopes = backend.zeros(len(weights.flat), 1)
        with backend.record() as self.program:
            self.network.forward()
            self.network.backward()
            if dynamic.rate is None:
                backend.sum(_slope, 1, self._slopes, gradients.flat, weights.flat, trained.flat)
            moving = [weights.flat, power.flat]
            backend.map(_rmsprop, moving, *moving, gradients.flat, trained.flat, *settings)

    def logprobs(self, batch: Batch) -> np.ndarray:
        """ln P of each target, [T, 1], from the weights as they were before this window."""
        dynamic = self._dynamic
        self._steps += 1
        self.network.feed.host["settings"][:, 0] = (
            self.rate,
            defaults.DYNAMIC_DECAY if dynamic.decay is None else dynamic.decay,
            1 - dynamic.beta,
            1 / (1 - dynamic.beta**self._steps),
            dynamic.epsilon,
        )
        logprobs = super().logprobs(batch)
        self.network.context.weights.refresh()
        if dynamic.rate is None:
            self._steer(float(self._backend.download(self._slopes).sum()))
        return logprobs

    def _steer(self, slope: float) -> None:
        """`slope` is that of the last window's loss, along the line from the trained weights to the present.

        If it is negative, going further would have been better, so the rate rises.
        """
        if slope and math.isfinite(slope):
            share = 1 / min(self._steps, SLOPES_AVERAGED)
            self._mean_square_slope += share * (slope * slope - self._mean_square_slope)
            gain = max(FIRST_GAIN / math.sqrt(self._steps), LEAST_GAIN)
            self.rate *= math.exp(gain * (UPWARD_DRIFT - slope / math.sqrt(self._mean_square_slope)))

    def fill(self, scores: Scores) -> None:
        """All of a stream's passages but the last must be whole windows."""
        for start in range(0, scores.tokens, self._dynamic.window):
            self.score_into(scores, consecutive(np.array([start]), scores.tokens, 0, self._dynamic.window))

    def verify(self) -> None:
        graph, shape = self.network.graph, trial_shape(self.network.context.shape)

        def one_window(backend: Backend) -> dict[str, np.ndarray]:
            trained = Weights(backend, graph.tensors)
            trained.upload(trial_values(graph))
            trial = DynamicEvaluator(graph, trained, Dynamic(window=shape.steps))
            trial.logprobs(trial_batch(shape, graph.output.size))
            context = trial.network.context
            assert context.gradients is not None
            gradients = context.gradients.download().items()
            return context.weights.download() | {
                f"the gradient of {name}": value for name, value in gradients
            }

        self._backend.verify((graph.configs, graph.output.size, shape, "dynamic"), one_window)


class DynamicScorer:
    """The adapted model, alone or mixed with the static one."""

    def __init__(self, static: StaticScorer, dynamic: Dynamic) -> None:
        self._static, self._adapting = static, DynamicEvaluator(static.graph, static.weights, dynamic)
        self._adapting.verify()
        self._weight = 1.0 if dynamic.weight is None and dynamic.rate is not None else dynamic.weight
        self._mixture = OnlineMixture()

    def fill(self, scores: Scores) -> None:
        if self._weight == 1:
            self._adapting.fill(scores)
            return
        adapted = Scores(scores.passage)
        self._adapting.fill(adapted)
        self._static.fill(scores)
        static = scores.logprobs
        if self._weight is None:
            unless_diverged = np.where(np.isfinite(adapted.logprobs), adapted.logprobs, static)
            static[:] = self._mixture(static, unless_diverged)
        else:
            static[:] = mix(static, adapted.logprobs, self._weight)
