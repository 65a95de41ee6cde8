"""The class-factored softmax."""

from collections.abc import Callable, Sequence

import numpy as np

from rnnlm.backend.formula import add
from rnnlm.backend.program import Array
from rnnlm.config.schema import LayerConfig
from rnnlm.errors import InputError
from rnnlm.model.layer import Context, Lexicon
from rnnlm.model.outputs.base import Stages
from rnnlm.model.outputs.softmax import WithinClasses, WordLogits, all_logprobs, softmax_loss
from rnnlm.model.parameters import ParameterSpec
from rnnlm.reader import Batch


class ClassOutput(WordLogits):
    """P(word) = P(class) * P(word | class). A class is a run of word ids."""

    keys = ("tied", "classes")
    prefers_large_batches = True

    def __init__(self, config: LayerConfig, input_sizes: Sequence[int], lexicon: Lexicon) -> None:
        super().__init__(config, input_sizes, lexicon)
        if lexicon.class_starts is None:
            raise InputError(f"layer '{self.name}' needs a vocabulary with word classes")
        self.starts = lexicon.class_starts
        self.ranges = np.stack([self.starts[:-1], self.starts[1:]], axis=1)
        self.class_of = np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))
        self.class_names = f"{self.name}.class_weight", f"{self.name}.class_bias"

    def tensors(self) -> dict[str, ParameterSpec]:
        counts = np.add.reduceat(self.counts, self.starts[:-1])
        return super().tensors() | {
            self.class_names[0]: ParameterSpec(
                (len(counts), self.input_sizes[0]), self.input_sizes[0] ** -0.5
            ),
            self.class_names[1]: ParameterSpec((len(counts),), centre=np.log(counts / counts.sum())),
        }

    def rows_used(self, batch: Batch, fed: dict[str, np.ndarray]) -> np.ndarray:
        used = np.zeros(len(self.starts) - 1, bool)
        used[self.class_of[batch.targets]] = True
        return np.flatnonzero(used.repeat(np.diff(self.starts)))

    def most_rows_used(self, tokens: int) -> int:
        return int(np.sort(np.diff(self.starts))[-tokens:].sum())

    def predict(self, context: Context, x: Array, loss_weights: Array | None) -> Array:
        backend = context.backend
        class_ranges = backend.array(self.ranges, np.uint32)
        classes = backend.take(backend.array(self.class_of[:, None], np.uint32), context.targets)
        class_logprob, word_logprob = context.zeros(1), context.zeros(1)
        d_x = softmax_loss(context, x, self.class_names, classes, class_logprob, loss_weights)

        sort, unsort = backend.group_order(classes, len(class_ranges))
        within = WithinClasses(backend.take(class_ranges, sort(classes)), int(np.diff(self.starts).max()))
        weights = None if loss_weights is None else sort(loss_weights)
        d_x_within = softmax_loss(
            context, sort(x), self.names, sort(context.targets), word_logprob, weights, within
        )
        backend.map(add, context.logprob, unsort(word_logprob), class_logprob)
        if d_x is not None:
            backend.map(add, d_x, d_x, unsort(d_x_within))
        return d_x

    def distribution(self, context: Context, x: Array) -> Callable[[], np.ndarray]:
        words, classes = all_logprobs(context, x, self.names), all_logprobs(context, x, self.class_names)

        def read() -> np.ndarray:
            logits, firsts, sizes = words(), self.starts[:-1], np.diff(self.starts)
            logits -= np.maximum.reduceat(logits, firsts, axis=1).repeat(sizes, axis=1)
            totals = np.add.reduceat(np.exp(logits), firsts, axis=1)
            return logits + (classes() - np.log(totals)).repeat(sizes, axis=1)

        return read

    @property
    def stages(self) -> Stages:
        return Stages(self.starts, self._class_distribution, self._logits_within_class)

    def _class_distribution(self, context: Context, x: Array) -> Callable[[], np.ndarray]:
        return all_logprobs(context, x, self.class_names)

    def _logits_within_class(self, context: Context, x: Array) -> Callable[[], list[np.ndarray]]:
        backend, logits = context.backend, context.zeros(self.size)
        class_range = backend.take(backend.array(self.ranges, np.uint32), context.targets)
        backend.grouped_logits(logits, x, context.weights.operands[self.names[0]], class_range)
        bias = backend.download(context.weights[self.names[1]])[0]
        return lambda: [
            backend.download(logits[row, first:end]) + bias[first:end]
            for row, (first, end) in enumerate(backend.download(class_range).tolist())
        ]
