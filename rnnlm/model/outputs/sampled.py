"""The sampled softmax."""

import functools
from dataclasses import replace

import numpy as np

from rnnlm.backend.feed import Fields
from rnnlm.backend.formula import Value, multiply, same, where
from rnnlm.backend.plain import Softmax
from rnnlm.backend.program import Array
from rnnlm.model.layer import Context, Phase
from rnnlm.model.outputs.softmax import SoftmaxOutput, logit_chunks
from rnnlm.reader import Batch


def _sample_logit(logit: Value, bias: Value, correction: Value, sample: Value, target: Value) -> Value:
    return where(sample == target, -1e30, logit + bias + correction)


def _add_product(total: Value, a: Value, b: Value) -> Value:
    return total + a * b


class SampledOutput(SoftmaxOutput):
    """A full softmax that trains on each target and a sample of other words, shared by the batch.

    A sampled word's odds are divided by its chance of being sampled, so the normaliser is unbiased. In
    training, `context.logprob` comes from that estimate.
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
        sample_bias = backend.take(bias, samples)
        target_rows, target_bias = backend.take(weight, targets), backend.take(bias, targets)
        backend.sum(multiply, 1, target_bias, x, target_rows, accumulate=True)
        last, no_bias = backend.array(np.full(targets.shape, count), np.uint32), backend.zeros(1, count + 1)
        d_x, d_target, d_target_rows = context.zeros(width), context.zeros(1), context.zeros(width)
        d_rows, d_bias = backend.zeros(count + 1, width), backend.zeros(1, count + 1)
        transposed, by_sample = backend.pack(rows.T), (sample_bias.T, context.fed["corrections"].T, samples.T)
        for chunk, logits, d_logits in logit_chunks(context, count + 1, learning=True):
            assert d_logits is not None
            backend.matmul(logits, x[chunk], transposed)
            backend.map(_sample_logit, logits[:, :count], logits[:, :count], *by_sample, targets[chunk])
            backend.map(same, logits[:, count:], target_bias[chunk])
            job = Softmax(
                logits, no_bias, last[chunk], context.logprob[chunk], None, loss_weights[chunk], d_logits
            )
            backend.softmax(job)
            adding = chunk.start > 0
            backend.logits_backward(job, x[chunk], rows, (d_x[chunk], d_rows, d_bias), (adding, adding))
            backend.map(same, d_target[chunk], d_logits[:, count:])
        backend.map(_add_product, d_x, d_x, d_target, target_rows)
        with backend.side_stream():
            backend.map(multiply, d_target_rows, d_target, x)
            context.add_gradient_rows(self.names[0], samples, d_rows[:count])
            context.add_gradient_rows(self.names[0], targets, d_target_rows)
            context.add_gradient_rows(self.names[1], samples, d_bias.T[:count])
            context.add_gradient_rows(self.names[1], targets, d_target)
        return d_x
