"""Regularisers: dropout in its several kinds, and penalties on activations."""

import zlib
from collections.abc import Callable

import numpy as np

from rnnlm.backend.formula import Value, where
from rnnlm.backend.program import Array
from rnnlm.model.layer import Backward, Context, Layer, Phase


def _scramble(bits: Value) -> Value:
    """A 32-bit mixing function, with the constants of Chris Wellons's lowbias32."""
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


def dropout(
    x: Value, key: Value, salt: Value, row: Value, column: Value, threshold: Value, scale: Value
) -> Value:
    # The draw is a function of (step, layer, position), so every device, worker and resumed run agrees on it.
    bits = _scramble(_scramble(_scramble(key ^ salt) + row) + column * 0x9E3779B9)
    return where(bits >= threshold, x * scale, 0.0)


def dropper(
    context: Context, name: str, rate: float, rows: Array, columns: int
) -> Callable[[Array, Array], Array]:
    """Return `drop(out, x)`, which applies one mask each time. Equal ids in `rows` share their draws."""
    backend = context.backend
    settings = (
        context.fed["key"],
        backend.constant(zlib.crc32(name.encode()), np.uint32),
        rows,
        backend.array(np.arange(columns)[None, :], np.uint32),
        backend.constant(int(rate * 2**32), np.uint32),
        backend.constant(1 / (1 - rate)),
    )

    def drop(out: Array, x: Array) -> Array:
        backend.map(dropout, out, x, *settings)
        return out

    return drop


class Dropout(Layer):
    keys = ("rate", "locked")
    required_keys = ("rate",)

    def forward(self, context: Context, *inputs: Array) -> tuple[Array, Backward]:
        if context.phase is not Phase.TRAIN or not self.config.rate:
            return inputs[0], lambda d_output: [d_output]
        shape = context.shape
        step, sequence = np.divmod(np.arange(shape.rows)[:, None], shape.sequences)
        positions = (
            shape.first_sequence + sequence + (0 if self.config.locked else step * shape.all_sequences)
        )
        drop = dropper(
            context, self.name, self.config.rate, context.backend.array(positions, np.uint32), self.size
        )
        return drop(self.new_output(context), inputs[0]), lambda d_output: [
            drop(context.zeros(self.size), d_output)
        ]


def _size_penalty(d_x: Value, x: Value, mask: Value, weight: Value) -> Value:
    return d_x + where(mask > 0, weight * x, 0.0)


def _change_penalty(d_x: Value, x: Value, neighbour: Value, keep: Value, mask: Value, weight: Value) -> Value:
    return d_x + where(keep * mask > 0, weight * (x - neighbour), 0.0)


class Penalty(Layer):
    """Passes its input on. In training, adds ar * mean(x²) + tar * mean((x[t] - x[t-1])²) to the loss."""

    keys = ("ar", "tar")

    def forward(self, context: Context, *inputs: Array) -> tuple[Array, Backward]:
        (x,) = inputs
        backend, shape = context.backend, context.shape

        def backward(d_output: Array) -> list[Array]:
            if context.phase is not Phase.TRAIN:
                return [d_output]
            d_x = context.zeros(self.size)
            per_step = shape.all_sequences * self.size
            weight = backend.constant(2 * self.config.ar / (shape.steps * per_step))
            backend.map(_size_penalty, d_x, d_output, x, context.mask, weight)
            if self.config.tar and shape.steps > 1:
                weight = backend.constant(2 * self.config.tar / ((shape.steps - 1) * per_step))
                early, late = slice(None, -shape.sequences), slice(shape.sequences, None)
                counted = context.keep[late], context.mask[late]
                for own, other in ((early, late), (late, early)):
                    backend.map(_change_penalty, d_x[own], d_x[own], x[own], x[other], *counted, weight)
            return [d_x]

        return x, backward
