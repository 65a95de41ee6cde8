"""Dynamic evaluation (Krause et al., 2018): the model goes on learning from the text that it has scored."""

from dataclasses import dataclass

import numpy as np

from rnnlm import defaults
from rnnlm.backend.formula import Value, sqrt
from rnnlm.backend.plain import Backend
from rnnlm.errors import InputError
from rnnlm.model.file import SavedModel
from rnnlm.model.layer import Phase, Shape
from rnnlm.model.parameters import Weights
from rnnlm.reader import Batch
from rnnlm.training.learner import Learner
from rnnlm.training.optimizers import Optimizer

LONGEST_WINDOW = 1000


@dataclass(frozen=True, kw_only=True)
class Dynamic:
    """After each `window` of tokens, the weights take an RMSprop step and go `decay` of the way back."""

    rate: float = defaults.DYNAMIC_RATE
    decay: float = defaults.DYNAMIC_DECAY
    window: int = defaults.DYNAMIC_WINDOW
    epsilon: float = defaults.DYNAMIC_EPSILON
    beta: float = defaults.DYNAMIC_BETA

    def __post_init__(self) -> None:
        if not (self.rate >= 0 and self.epsilon > 0 and 0 <= self.decay <= 1 and 0 <= self.beta < 1):
            raise InputError(f"{self}: needs rate >= 0, epsilon > 0, decay from 0 to 1 and beta below 1")
        if not 1 <= self.window <= LONGEST_WINDOW:
            raise InputError(f"the window of dynamic evaluation must be from 1 to {LONGEST_WINDOW}")


def _anchored_rmsprop(
    weight: Value, gradient: Value, power: Value, anchor: Value, decay: Value, *settings: Value
) -> tuple[Value, ...]:
    rate, power_share, power_scale, epsilon = settings
    power = power + power_share * (gradient * gradient - power)
    step = rate * gradient / (sqrt(power * power_scale) + epsilon)
    return weight - step + decay * (anchor - weight), power, anchor


class AnchoredRmsProp(Optimizer):
    """RMSprop that decays towards its second moment, which holds the trained weights."""

    moments = 2

    def __init__(self, dynamic: Dynamic) -> None:
        self.rule, self.weight_decay = _anchored_rmsprop, dynamic.decay
        self.beta, self.epsilon = dynamic.beta, dynamic.epsilon

    def settings(self, step: int, lrate: float) -> tuple[float, ...]:
        return lrate, 1 - self.beta, 1 / (1 - self.beta**step), self.epsilon


class DynamicEvaluator:
    """Scores the windows of one text in order, on its own copy of the weights."""

    def __init__(self, saved: SavedModel, backend: Backend, dynamic: Dynamic) -> None:
        self.shape, self._rate = Shape(dynamic.window, 1), dynamic.rate
        weights = Weights(backend, saved.graph.tensors)
        weights.upload(saved.tensors)
        self._learner = Learner(saved.graph, weights, self.shape, AnchoredRmsProp(dynamic), phase=Phase.TEST)
        self._learner.moments[1].upload(saved.tensors)
        self._learner.verify()

    def logprobs(self, batch: Batch) -> np.ndarray:
        """ln P of each target, [T, 1], from the weights as they were before this window."""
        learner = self._learner
        learner.step(batch, self._rate)
        return learner.backend.download(learner.network.context.logprob)
