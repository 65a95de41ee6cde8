"""The full softmax, and the pieces that other outputs share with it."""

from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from rnnlm.arithmetic import ceil_div
from rnnlm.backend.formula import Value, multiply
from rnnlm.backend.plain import Softmax
from rnnlm.backend.program import Array
from rnnlm.config.schema import LayerConfig
from rnnlm.model.feedforward import EMBEDDING_SPREAD
from rnnlm.model.layer import Context, Lexicon
from rnnlm.model.outputs.base import Output
from rnnlm.model.parameters import ParameterSpec

DIAGONAL_BLOCK = 64
CLASS_MARGIN = 4  # columns; a GPU's stores start at multiples of this


class WithinClasses(NamedTuple):
    """For rows that are sorted by class."""

    ranges: Array  # [N, 2]: each row's first word, and the end
    widest: int


def softmax_buffers(
    context: Context, rows: int, columns: int, learning: bool, used: int | None = None
) -> tuple[Array, Array | None]:
    """Room for logits, and for their gradient, which replaces them where the types allow."""
    backend = context.backend
    logits = backend.overlapping_zeros(rows, columns, used or columns)
    if not learning:
        return logits, None
    if backend.operand_type == logits.dtype:
        return logits, logits
    return logits, backend.overlapping_zeros(rows, columns, used or columns, backend.operand_type)


def logit_chunks(
    context: Context, columns: int, learning: bool, classes: WithinClasses | None = None
) -> Iterator[tuple[slice, Array, Array | None]]:
    """Each chunk of the rows, with room for its logits and their gradient. All share that room."""
    backend, rows = context.backend, context.shape.rows
    width = classes.widest + CLASS_MARGIN if classes and backend.keeps_within_classes else columns
    chunk_rows = ceil_div(rows, ceil_div(rows, backend.chunk_rows(width, learning)))
    logits, d_logits = softmax_buffers(context, chunk_rows, columns, learning, width)
    for start in range(0, rows, chunk_rows):
        used = slice(rows - start)
        yield slice(start, start + chunk_rows), logits[used], None if d_logits is None else d_logits[used]


def softmax_loss(
    context: Context,
    x: Array,
    names: tuple[str, str],
    targets: Array,
    logprob: Array,
    loss_weights: Array | None,
    classes: WithinClasses | None = None,
) -> Array:
    """A softmax of x @ weight.T + bias, a chunk of rows at a time. Returns x's gradient, given loss weights.

    The backward pass follows each chunk at once, so that no more than a chunk of logits ever exists.
    """
    backend = context.backend
    weight, bias = context.weights.operands[names[0]], context.weights[names[1]]
    if context.gradients is None and classes is None:
        backend.target_logprobs(logprob, x, context.transposed(names[0]), bias, targets)
        return None
    d_x = None if loss_weights is None else context.zeros(x.shape[1])
    for chunk, logits, d_logits in logit_chunks(context, len(weight), loss_weights is not None, classes):
        job = Softmax(
            logits,
            bias,
            targets[chunk],
            logprob[chunk],
            class_range=None if classes is None else classes.ranges[chunk],
            weights=None if loss_weights is None else loss_weights[chunk],
            gradient=d_logits,
        )
        if job.class_range is None:
            backend.matmul(job.logits, x[chunk], context.transposed(names[0]))
        else:
            backend.grouped_logits(job.logits, x[chunk], weight, job.class_range)
        backend.softmax(job)
        if d_x is not None:
            (d_weight, adding_weight), (d_bias, adding_bias) = map(context.gradient, names)
            gradients = d_x[chunk], d_weight, d_bias
            backend.logits_backward(job, x[chunk], weight, gradients, (adding_weight, adding_bias))
    return d_x


def _biased_less(logit: Value, bias: Value, other: Value) -> Value:
    return logit + bias - other


def all_logprobs(context: Context, x: Array, names: tuple[str, str]) -> Callable[[], np.ndarray]:
    """Record a whole log-softmax, and return a function that reads it. Column 0 shows the normaliser."""
    backend, bias = context.backend, context.weights[names[1]]
    logits, first, normaliser = context.zeros(bias.shape[1]), context.zeros(1), context.zeros(1)
    backend.matmul(logits, backend.operand(x), context.transposed(names[0]))
    backend.softmax(Softmax(logits, bias, context.zeros(1, np.uint32), first))
    backend.map(_biased_less, normaliser, logits[:, :1], bias[:, :1], first)
    backend.map(_biased_less, logits, logits, bias, normaliser)
    return lambda: backend.download(logits)


class WordLogits(Output):
    """An output with a row of weights and a bias for each word."""

    keys: ClassVar[tuple[str, ...]] = ("tied",)

    def __init__(self, config: LayerConfig, input_sizes: Sequence[int], lexicon: Lexicon) -> None:
        super().__init__(config, input_sizes, lexicon)
        self.names = f"{config.tied or self.name}.weight", f"{self.name}.bias"
        self.table = self.names[0]
        self.counts = np.maximum(lexicon.counts, 1).astype(np.float64)

    @property
    def width(self) -> int:
        """Of a word's row."""
        return self.input_sizes[0]

    def tensors(self) -> dict[str, ParameterSpec]:
        # Starting as the unigram model saves the first hundreds of steps.
        tensors = {self.names[1]: ParameterSpec((self.size,), centre=np.log(self.counts / self.counts.sum()))}
        if not self.config.tied:
            spread = min(EMBEDDING_SPREAD, self.width**-0.5)
            tensors = {self.names[0]: ParameterSpec((self.size, self.width), spread)} | tensors
        return tensors


class SoftmaxOutput(WordLogits):
    @property
    def logit_tensors(self) -> tuple[str, str]:
        return self.names

    def predict(self, context: Context, x: Array, loss_weights: Array | None) -> Array:
        return softmax_loss(context, x, self.names, context.targets, context.logprob, loss_weights)

    def distribution(self, context: Context, x: Array) -> Callable[[], np.ndarray]:
        return all_logprobs(context, x, self.names)


def target_logits(context: Context, x: Array, names: tuple[str, str]) -> Array:
    """Record the logit of each row's target alone, rounded as a softmax over all the words rounds it."""
    backend, count = context.backend, context.shape.rows
    rows = backend.take(context.weights.operands[names[0]], context.targets)
    logits = backend.take(context.weights[names[1]].T, context.targets)
    factors = x, rows
    if backend.precision not in ("float32", "float64") and rows.dtype == backend.real:
        # Only a product rounds its operands, so take the diagonals of some.
        side = min(count, DIAGONAL_BLOCK)
        factors = context.zeros(side), backend.array(np.eye(side)[np.arange(count) % side])
        for block in (slice(first, first + side) for first in range(0, count, side)):
            backend.matmul(factors[0][block, : len(x[block])], x[block], rows[block].T)
    backend.sum(multiply, 1, logits, *factors, accumulate=True)
    return logits
