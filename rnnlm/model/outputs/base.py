"""What every output layer does.

It fills `context.logprob` with exactly normalised log probabilities. The loss is minus their sum over the
counted positions, divided by the batch's size.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnlm.backend.feed import Fields
from rnnlm.backend.formula import Value, where
from rnnlm.backend.program import Array
from rnnlm.config.schema import LayerConfig
from rnnlm.model.layer import Backward, Context, Layer, Lexicon, Phase


def _loss_share(mask: Value, share: Value) -> Value:
    return where(mask > 0, share, 0.0)


def _loss_weights(context: Context) -> Array:
    weights = context.zeros(1)
    share = context.backend.constant(1 / (context.shape.steps * context.shape.all_sequences))
    with context.backend.side_stream():
        context.backend.map(_loss_share, weights, context.mask, share)
    return weights


class Stages(NamedTuple):
    """Drawing a part, and then a word from its softmax. Both functions record, as `distribution` does."""

    first_words: np.ndarray  # of each part
    parts: Callable[[Context, Array], Callable[[], np.ndarray]]  # ln P of each, [N, parts]
    words: Callable[[Context, Array], Callable[[], Any]]  # each row's logits, in the part that is its target


class Output(Layer, abc.ABC):
    prefers_large_batches = False  # a row uses few of the weights, so few rows share the cost of reading one
    multiplies_input = True

    def __init__(self, config: LayerConfig, input_sizes: Sequence[int], lexicon: Lexicon) -> None:
        super().__init__(config, input_sizes, lexicon)
        self.size = len(lexicon)

    @property
    def logit_tensors(self) -> tuple[str, str] | None:
        """The weight and the bias, if ln P(word) is x @ weight[word] + bias[word] less one normaliser."""
        return None

    @abc.abstractmethod
    def predict(self, context: Context, x: Array, loss_weights: Array | None) -> Array:
        """Record ln P of the targets. Given each row's share of the loss, return x's gradient."""

    @abc.abstractmethod
    def distribution(self, context: Context, x: Array) -> Callable[[], np.ndarray]:
        """Record what the whole distribution needs. The result reads ln P, [N, V], after a run."""

    @property
    def stages(self) -> Stages | None:
        """A way to draw a word that costs less than the whole distribution, if there is one."""
        return None

    def fields(self, phase: Phase, real: type) -> Fields:
        """What `draw` fills before each step."""
        return {}

    def draw(self, fed: dict[str, np.ndarray], seed: int, step: int) -> None:
        pass

    def forward(self, context: Context, *inputs: Array) -> tuple[Array, Backward]:
        loss_weights = None if context.gradients is None else _loss_weights(context)
        d_x = self.predict(context, context.backend.operand(inputs[0]), loss_weights)
        return context.logprob, lambda _: [d_x]
