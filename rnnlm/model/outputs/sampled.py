"""The sampled softmax."""

import functools
from dataclasses import replace

import numpy as np

from rnnlm.backend.feed import Fields
from rnnlm.backend.formula import Value, add, multiply, same
from rnnlm.backend.plain import Softmax
from rnnlm.backend.program import Array
from rnnlm.model.layer import Context, Phase
from rnnlm.model.outputs.softmax import SoftmaxOutput, logit_chunks
from rnnlm.reader import Batch

# Drawing for many steps at once costs little more than for one, which waits for memory.
STEPS_DRAWN_AT_ONCE = 16


def _target_backward(d_logit: Value, d_x: Value, x: Value, row: Value) -> tuple[Value, Value]:
    return d_x + d_logit * row, d_logit * x


class SampledOutput(SoftmaxOutput):
    """A full softmax that trains on each target and a sample of other words, shared by the batch.

    A sampled word's odds are divided by its chance of being sampled, so the normaliser is unbiased. In
    training, `context.logprob` comes from that estimate.
    """

    keys = ("tied", "samples")
    _drawn: tuple[tuple[int, int], np.ndarray, np.ndarray] | None = None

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
        first = step - step % STEPS_DRAWN_AT_ONCE
        if self._drawn is None or self._drawn[0] != (seed, first):
            self._drawn = (seed, first), *self._draw_from(seed, first)
        fed["samples"][:, 0], fed["corrections"][:, 0] = (rows[step - first] for rows in self._drawn[1:])

    def _draw_from(self, seed: int, first_step: int) -> tuple[np.ndarray, np.ndarray]:
        """A row of words in rising order for each step, and one of their corrections."""
        steps = range(first_step, first_step + STEPS_DRAWN_AT_ONCE)
        offsets = [np.random.default_rng([seed, step]).random(self.samples) for step in steps]
        # One word from each unit of the running chances: frequent words always, the others evenly by rank.
        words = self._running_chances.searchsorted(np.arange(self.samples) + offsets, side="right")
        return words, -np.log(self.chances[words])

    def rows_used(self, batch: Batch, fed: dict[str, np.ndarray]) -> np.ndarray:
        return np.append(batch.targets, fed["samples"])

    def most_rows_used(self, tokens: int) -> int:
        return tokens + self.samples

    def exact_logprobs(self, context: Context, steps: int) -> Array:
        """In training: record ln P of the targets of the window's first steps under the full softmax."""
        shape = replace(context.shape, steps=steps)
        logprob, x = context.backend.zeros(shape.rows, 1), context.values[self.config.inputs[0]][: shape.rows]
        first_steps = replace(context, shape=shape, targets=context.targets[: shape.rows], logprob=logprob)
        super().predict(first_steps, context.backend.operand(x), None)
        return logprob

    def predict(self, context: Context, x: Array, loss_weights: Array | None) -> Array:
        if context.phase is not Phase.TRAIN or loss_weights is None:
            return super().predict(context, x, loss_weights)
        backend, count, width = context.backend, self.samples, x.shape[1]
        weight, bias = context.weights.operands[self.names[0]], context.weights[self.names[1]].T
        samples, targets = context.fed["samples"], context.targets

        # The last column is the target's. Its row of `rows` stays zero.
        rows = backend.zeros(count + 1, width, weight.dtype)
        backend.gather(rows[:count], weight, samples)
        biases = backend.zeros(1, count + 1)
        backend.map(add, biases[:, :count], backend.take(bias, samples).T, context.fed["corrections"].T)
        target_rows, target_bias = backend.take(weight, targets), backend.take(bias, targets)
        backend.sum(multiply, 1, target_bias, x, target_rows, accumulate=True)
        last = backend.array(np.full(targets.shape, count), np.uint32)
        d_x, d_target = context.zeros(width), context.zeros(1)
        d_rows, d_bias = backend.zeros(count + 1, width), backend.zeros(1, count + 1)
        transposed, rows = backend.pack(rows.T), backend.pack(rows)
        for chunk, logits, d_logits in logit_chunks(context, count + 1, learning=True):
            assert d_logits is not None
            backend.matmul(logits, x[chunk], transposed)
            backend.rule_out(logits[:, :count], samples, targets[chunk])
            backend.map(same, logits[:, count:], target_bias[chunk])
            job = Softmax(
                logits, biases, last[chunk], context.logprob[chunk], None, loss_weights[chunk], d_logits
            )
            backend.softmax(job)
            adding = chunk.start > 0
            backend.logits_backward(job, x[chunk], rows, (d_x[chunk], d_rows, d_bias), (adding, adding))
            backend.map(same, d_target[chunk], d_logits[:, count:])
        d_target_rows = target_rows if target_rows.dtype == backend.real else context.zeros(width)
        backend.map(_target_backward, [d_x, d_target_rows], d_target, d_x, x, target_rows)
        with backend.side_stream():
            context.add_gradient_rows(self.names[0], samples, d_rows[:count])
            context.add_gradient_rows(self.names[0], targets, d_target_rows)
            context.add_gradient_rows(self.names[1], samples, d_bias.T[:count])
            context.add_gradient_rows(self.names[1], targets, d_target)
        return d_x
