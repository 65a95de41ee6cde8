"""Output layers: the full, class-factored and sampled softmax.

Each fills `window.logprob` with exactly normalised log probabilities. The loss is minus their sum over the
counted positions, divided by the batch's size.
"""

import functools
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from rnnlm.backend.feed import Fields
from rnnlm.backend.formula import Value, add, multiply, same, where
from rnnlm.backend.plain import Softmax
from rnnlm.backend.program import Array
from rnnlm.config import LayerConfig
from rnnlm.errors import InputError
from rnnlm.model.feedforward import EMBEDDING_SPREAD
from rnnlm.model.layer import Backward, Layer, Lexicon, Phase, Window
from rnnlm.model.parameters import Tensor

# The program option under which a sampled softmax also works out its exact log probabilities.
EXACT = "exact"


def _loss_share(mask: Value, share: Value) -> Value:
    return where(mask > 0, share, 0.0)


def _loss_weights(window: Window) -> Array:
    weights = window.zeros(1)
    share = window.backend.constant(1 / (window.shape.steps * window.shape.all_lanes))
    with window.backend.aside():
        window.backend.map(_loss_share, weights, window.mask, share)
    return weights


def _softmax_buffers(window: Window, rows: int, columns: int, learning: bool) -> tuple[Array, Array | None]:
    """Room for logits, and for their gradient, which replaces them where the types allow."""
    backend = window.backend
    logits = backend.zeros(rows, columns)
    if not learning:
        return logits, None
    return logits, logits if backend.operand_type == logits.dtype else backend.zeros(
        rows, columns, backend.operand_type
    )


def _predict(
    window: Window,
    x: Array,
    names: tuple[str, str],
    targets: Array,
    logprob: Array,
    loss_weights: Array | None,
    band: Array | None = None,
) -> Array:
    """A softmax of x @ weight.T + bias, a chunk of rows at a time. Returns x's gradient, given loss weights.

    The backward pass follows each chunk at once, so that no more than a chunk of logits ever exists.
    """
    backend, rows = window.backend, window.shape.rows
    weight, bias = window.weights.operands[names[0]], window.weights[names[1]]
    chunks = -(-rows // backend.chunk_rows(len(weight), loss_weights is not None))
    chunk_rows = -(-rows // chunks)
    logits, d_logits = _softmax_buffers(window, chunk_rows, len(weight), loss_weights is not None)
    d_x = None if loss_weights is None else window.zeros(x.shape[1])
    for start in range(0, rows, chunk_rows):
        chunk, used = slice(start, start + chunk_rows), slice(min(chunk_rows, rows - start))
        job = Softmax(
            logits[used],
            bias,
            targets[chunk],
            logprob[chunk],
            band=None if band is None else band[chunk],
            weights=None if loss_weights is None else loss_weights[chunk],
            gradient=None if d_logits is None else d_logits[used],
        )
        if job.band is None:
            backend.matmul(job.logits, x[chunk], window.transposed(names[0]))
        else:
            backend.band_logits(job.logits, x[chunk], weight, job.band)
        backend.softmax(job)
        if d_x is not None:
            (d_weight, adding_weight), (d_bias, adding_bias) = map(window.gradient, names)
            gradients = d_x[chunk], d_weight, d_bias
            backend.logits_backward(job, x[chunk], weight, gradients, (adding_weight, adding_bias))
    return d_x


def _normalised(logit: Value, bias: Value, first_logit: Value, first_bias: Value, first: Value) -> Value:
    return logit + bias - (first_logit + first_bias - first)


def _all_logprobs(window: Window, x: Array, names: tuple[str, str]) -> Callable[[], np.ndarray]:
    """Record a whole log-softmax, and return a function that reads it. Column 0 shows the normaliser."""
    backend, bias = window.backend, window.weights[names[1]]
    logits, logprobs, first = window.zeros(bias.shape[1]), window.zeros(bias.shape[1]), window.zeros(1)
    backend.matmul(logits, backend.operand(x), window.transposed(names[0]))
    backend.softmax(Softmax(logits, bias, window.zeros(1, np.uint32), first))
    backend.map(_normalised, logprobs, logits, bias, logits[:, :1], bias[:, :1], first)
    return lambda: backend.download(logprobs)


class Output(Layer):
    """The full softmax."""

    keys: ClassVar[tuple[str, ...]] = ("tied",)
    multiplies_input = True

    def __init__(self, config: LayerConfig, input_sizes: Sequence[int], lexicon: Lexicon) -> None:
        super().__init__(config, input_sizes, lexicon)
        self.size = len(lexicon)
        self.names = f"{config.tied or self.name}.weight", f"{self.name}.bias"
        self.counts = np.maximum(lexicon.counts, 1).astype(np.float64)

    def tensors(self) -> dict[str, Tensor]:
        # Starting as the unigram model saves the first hundreds of steps.
        tensors = {self.names[1]: Tensor((self.size,), centre=np.log(self.counts / self.counts.sum()))}
        if not self.config.tied:
            spread = min(EMBEDDING_SPREAD, self.input_sizes[0] ** -0.5)
            tensors = {self.names[0]: Tensor((self.size, self.input_sizes[0]), spread)} | tensors
        return tensors

    def fields(self, phase: Phase, real: type) -> Fields:
        """What `draw` fills before each step."""
        return {}

    def draw(self, fed: dict[str, np.ndarray], seed: int, step: int) -> None:
        pass

    def forward(self, window: Window, *inputs: Array) -> tuple[Array, Backward]:
        loss_weights = None if window.gradients is None else _loss_weights(window)
        d_x = self.predict(window, window.backend.operand(inputs[0]), loss_weights)
        return window.logprob, lambda _: [d_x]

    def predict(self, window: Window, x: Array, loss_weights: Array | None) -> Array:
        return _predict(window, x, self.names, window.targets, window.logprob, loss_weights)

    def distribution(self, window: Window, x: Array) -> Callable[[], np.ndarray]:
        """Record what the whole distribution needs. The result reads ln P, [N, V], after a run."""
        return _all_logprobs(window, x, self.names)


class ClassOutput(Output):
    """P(word) = P(class) * P(word | class). A class is a run of word ids."""

    keys = ("tied", "classes")

    def __init__(self, config: LayerConfig, input_sizes: Sequence[int], lexicon: Lexicon) -> None:
        super().__init__(config, input_sizes, lexicon)
        if lexicon.class_starts is None:
            raise InputError(f"layer '{self.name}' needs a vocabulary with word classes")
        self.starts = lexicon.class_starts
        self.class_of = np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))
        self.class_names = f"{self.name}.class_weight", f"{self.name}.class_bias"

    def tensors(self) -> dict[str, Tensor]:
        counts = np.add.reduceat(self.counts, self.starts[:-1])
        return super().tensors() | {
            self.class_names[0]: Tensor((len(counts), self.input_sizes[0]), self.input_sizes[0] ** -0.5),
            self.class_names[1]: Tensor((len(counts),), centre=np.log(counts / counts.sum())),
        }

    def predict(self, window: Window, x: Array, loss_weights: Array | None) -> Array:
        backend = window.backend
        bands = backend.array(np.stack([self.starts[:-1], self.starts[1:]], axis=1), np.uint32)
        classes = backend.take(backend.array(self.class_of[:, None], np.uint32), window.targets)
        class_logprob, word_logprob = window.zeros(1), window.zeros(1)
        d_x = _predict(window, x, self.class_names, classes, class_logprob, loss_weights)

        sort, unsort = backend.band_order(classes, len(bands))
        band, weights = (
            backend.take(bands, sort(classes)),
            None if loss_weights is None else sort(loss_weights),
        )
        d_x_within = _predict(window, sort(x), self.names, sort(window.targets), word_logprob, weights, band)
        backend.map(add, window.logprob, unsort(word_logprob), class_logprob)
        if d_x is not None:
            backend.map(add, d_x, d_x, unsort(d_x_within))
        return d_x

    def distribution(self, window: Window, x: Array) -> Callable[[], np.ndarray]:
        words, classes = _all_logprobs(window, x, self.names), _all_logprobs(window, x, self.class_names)

        def read() -> np.ndarray:
            logits, firsts, sizes = words(), self.starts[:-1], np.diff(self.starts)
            logits -= np.maximum.reduceat(logits, firsts, axis=1).repeat(sizes, axis=1)
            totals = np.add.reduceat(np.exp(logits), firsts, axis=1)
            return logits + (classes() - np.log(totals)).repeat(sizes, axis=1)

        return read


def _sample_logit(logit: Value, bias: Value, correction: Value, sample: Value, target: Value) -> Value:
    return where(sample == target, -1e30, logit + bias + correction)


def _add_product(total: Value, a: Value, b: Value) -> Value:
    return total + a * b


class SampledOutput(Output):
    """A full softmax that trains on each target and a sample of other words, shared by the batch.

    A sampled word's odds are divided by its chance of being sampled, so the normaliser is unbiased.
    """

    keys = ("tied", "samples")

    @property
    def samples(self) -> int:
        return min(self.config.samples, self.size)

    @functools.cached_property
    def chances(self) -> np.ndarray:
        """Each word's chance of being in a sample: in proportion to count^0.75, but at most 1."""
        weights = self.counts**0.75
        falling = np.sort(weights)[::-1]
        # With the k heaviest words always taken, the others share the remaining places.
        scales = (self.samples - np.arange(self.samples)) / np.cumsum(falling[::-1])[::-1][: self.samples]
        scale = scales[np.argmax(scales * falling[: self.samples] <= 1 + 1e-9)]
        return np.minimum(weights * scale, 1.0)

    @functools.cached_property
    def _running_chances(self) -> np.ndarray:
        return np.cumsum(self.chances)[:-1]

    def fields(self, phase: Phase, real: type) -> Fields:
        shape = self.samples, 1
        return {"samples": (shape, np.uint32), "corrections": (shape, real)} if phase is Phase.TRAIN else {}

    def draw(self, fed: dict[str, np.ndarray], seed: int, step: int) -> None:
        # One word from each unit of the running chances: frequent words always, the others evenly by rank.
        points = np.arange(self.samples) + np.random.default_rng([seed, step]).random(self.samples)
        words = self._running_chances.searchsorted(points, side="right")
        fed["samples"][:, 0] = words
        fed["corrections"][:, 0] = -np.log(self.chances[words])

    def predict(self, window: Window, x: Array, loss_weights: Array | None) -> Array:
        if window.phase is not Phase.TRAIN or loss_weights is None:
            return super().predict(window, x, loss_weights)
        backend, count, width = window.backend, self.samples, x.shape[1]
        with backend.only_with(EXACT):
            super().predict(window, x, None)
        weight, bias = window.weights.operands[self.names[0]], window.weights[self.names[1]].T
        samples, targets = window.fed["samples"], window.targets

        # The last column is the target's. Its row of `rows` stays zero.
        rows = backend.zeros(count + 1, width, weight.dtype)
        backend.gather(rows[:count], weight, samples)
        sample_bias = backend.take(bias, samples)
        target_rows, target_bias = backend.take(weight, targets), backend.take(bias, targets)
        logits, d_logits = _softmax_buffers(window, window.shape.rows, count + 1, learning=True)
        assert d_logits is not None
        backend.matmul(logits, x, rows.T)
        sampled = logits[:, :count]
        backend.map(
            _sample_logit, sampled, sampled, sample_bias.T, window.fed["corrections"].T, samples.T, targets
        )
        backend.sum(multiply, 1, target_bias, x, target_rows, accumulate=True)
        backend.map(same, logits[:, count:], target_bias)
        last = backend.array(np.full(targets.shape, count), np.uint32)
        job = Softmax(
            logits, backend.zeros(1, count + 1), last, window.zeros(1), None, loss_weights, d_logits
        )
        backend.softmax(job)

        d_x, d_rows, d_bias = (
            window.zeros(width),
            backend.zeros(count + 1, width),
            backend.zeros(1, count + 1),
        )
        d_target, d_target_rows = window.zeros(1), window.zeros(width)
        backend.logits_backward(job, x, rows, (d_x, d_rows, d_bias), (False, False))
        backend.map(same, d_target, d_logits[:, count:])
        backend.map(_add_product, d_x, d_x, d_target, target_rows)
        with backend.aside():
            backend.map(multiply, d_target_rows, d_target, x)
            window.add_gradient_rows(self.names[0], samples, d_rows[:count])
            window.add_gradient_rows(self.names[0], targets, d_target_rows)
            window.add_gradient_rows(self.names[1], samples, d_bias.T[:count])
            window.add_gradient_rows(self.names[1], targets, d_target)
        return d_x
