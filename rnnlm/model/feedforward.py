"""Layers without state: embedding, linear, activation, concat, add, multiply and layer norm."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from rnnlm.backend.formula import Value, add, multiply, same, sqrt
from rnnlm.backend.program import Array
from rnnlm.config.schema import LayerConfig
from rnnlm.errors import InputError
from rnnlm.model.cells import ACTIVATIONS
from rnnlm.model.dropout import dropper
from rnnlm.model.layer import Backward, Context, Layer, Lexicon, Phase
from rnnlm.model.parameters import ParameterSpec
from rnnlm.reader import Batch

EMBEDDING_SPREAD = 0.1
NORM_EPSILON = 1e-5


class Embedding(Layer):
    keys = ("size", "word_dropout")
    required_keys = ("size",)

    def __init__(self, config: LayerConfig, input_sizes: Sequence[int], lexicon: Lexicon) -> None:
        super().__init__(config, input_sizes, lexicon)
        self.table = f"{self.name}.weight"

    def tensors(self) -> dict[str, ParameterSpec]:
        return {f"{self.name}.weight": ParameterSpec((len(self.lexicon), self.size), EMBEDDING_SPREAD)}

    def rows_used(self, batch: Batch, fed: dict[str, np.ndarray]) -> np.ndarray:
        return batch.inputs

    def most_rows_used(self, tokens: int) -> int:
        return tokens

    def forward(self, context: Context, *inputs: Array) -> tuple[Array, Backward]:
        name = f"{self.name}.weight"
        dropping = context.phase is Phase.TRAIN and self.config.word_dropout > 0
        weights = context.weights.operands if self.only_multiplied and not dropping else context.weights
        output = context.backend.take(weights[name], context.words)
        if dropping:
            drop = dropper(context, self.name, self.config.word_dropout, context.words, 1)
            drop(output, output)

        def backward(d_output: Array) -> list[Array]:
            if dropping:
                d_output = drop(context.zeros(self.size), d_output)
            context.add_gradient_rows(name, context.words, d_output)
            return []

        return output, backward


def project(context: Context, weight: str, x: Array) -> tuple[Array, Backward]:
    """x @ weight.T, for the named weight."""
    backend = context.backend
    x = backend.operand(x)
    output = context.zeros(context.weights[weight].shape[0])
    backend.matmul(output, x, context.transposed(weight))

    def backward(d_output: Array) -> list[Array]:
        d_output, d_x = backend.operand(d_output), context.zeros(x.shape[1])
        backend.matmul(d_x, d_output, context.weights.operands[weight])
        context.linear_gradients(weight, None, d_output, x)
        return [d_x]

    return output, backward


def sum_into_gradient(context: Context, name: str, *factors: Array) -> None:
    """A vector's gradient: one factor, or the product of two, summed over the window."""
    with context.backend.side_stream():
        gradient, accumulate = context.gradient(name)
        context.backend.sum(
            same if len(factors) == 1 else multiply, 0, gradient, *factors, accumulate=accumulate
        )


class Linear(Layer):
    keys = ("size", "bias")
    required_keys = ("size",)
    multiplies_input = True

    def tensors(self) -> dict[str, ParameterSpec]:
        weight = {
            f"{self.name}.weight": ParameterSpec(
                (self.size, self.input_sizes[0]), self.input_sizes[0] ** -0.5
            )
        }
        return weight | {f"{self.name}.bias": ParameterSpec((self.size,))} if self.config.bias else weight

    def forward(self, context: Context, *inputs: Array) -> tuple[Array, Backward]:
        output, project_backward = project(context, f"{self.name}.weight", inputs[0])
        if not self.config.bias:
            return output, project_backward
        context.backend.map(add, output, output, context.weights[f"{self.name}.bias"])

        def backward(d_output: Array) -> list[Array]:
            sum_into_gradient(context, f"{self.name}.bias", d_output)
            return project_backward(d_output)

        return output, backward


class Concat(Layer):
    many_inputs = True

    def __init__(self, config: LayerConfig, input_sizes: Sequence[int], lexicon: Lexicon) -> None:
        super().__init__(config, input_sizes, lexicon)
        self.size = sum(input_sizes)

    def forward(self, context: Context, *inputs: Array) -> tuple[Array, Backward]:
        output = self.new_output(context)
        spans = [
            slice(*ends) for ends in itertools.pairwise(itertools.accumulate(self.input_sizes, initial=0))
        ]
        for span, x in zip(spans, inputs, strict=True):
            context.backend.map(same, output[:, span], x)

        def backward(d_output: Array) -> list[Array]:
            d_inputs = [context.zeros(size) for size in self.input_sizes]
            for span, d_x in zip(spans, d_inputs, strict=True):
                context.backend.map(same, d_x, d_output[:, span])
            return d_inputs

        return output, backward


def total(*terms: Value) -> Value:
    return sum(terms[1:], terms[0])


class _Elementwise(Layer):
    many_inputs = True

    def __init__(self, config: LayerConfig, input_sizes: Sequence[int], lexicon: Lexicon) -> None:
        super().__init__(config, input_sizes, lexicon)
        if len(set(input_sizes)) > 1:
            raise InputError(f"layer '{self.name}' has inputs of different sizes: {list(input_sizes)}")


class Add(_Elementwise):
    def forward(self, context: Context, *inputs: Array) -> tuple[Array, Backward]:
        output = self.new_output(context)
        context.backend.map(total, output, *inputs)
        return output, lambda d_output: [d_output] * len(inputs)


def _product(*factors: Value) -> Value:
    return math.prod(factors[1:], start=factors[0])


class Multiply(_Elementwise):
    def forward(self, context: Context, *inputs: Array) -> tuple[Array, Backward]:
        output = self.new_output(context)
        context.backend.map(_product, output, *inputs)

        def backward(d_output: Array) -> list[Array]:
            d_inputs = [context.zeros(self.size) for _ in inputs]
            for number, d_x in enumerate(d_inputs):
                context.backend.map(_product, d_x, d_output, *inputs[:number], *inputs[number + 1 :])
            return d_inputs

        return output, backward


@functools.cache
def _activation_backward(name: str) -> Callable[[Value, Value], Value]:
    def activation_backward(d_y: Value, y: Value) -> Value:
        return d_y * ACTIVATIONS[name][1](y)

    return activation_backward


class Activation(Layer):
    keys = required_keys = ("function",)

    def forward(self, context: Context, *inputs: Array) -> tuple[Array, Backward]:
        name, output = str(self.config.function), context.zeros(self.size)
        context.backend.map(ACTIVATIONS[name][0], output, inputs[0])

        def backward(d_output: Array) -> list[Array]:
            d_x = context.zeros(self.size)
            context.backend.map(_activation_backward(name), d_x, d_output, output)
            return [d_x]

        return output, backward


def _squared_deviation(x: Value, mean: Value, share: Value) -> Value:
    deviation = x - mean
    return deviation * deviation * share


def _normalise(x: Value, mean: Value, variance: Value, gain: Value, bias: Value) -> tuple[Value, Value]:
    normal = (x - mean) * (1 / sqrt(variance + NORM_EPSILON))
    return normal * gain + bias, normal


def _normalise_backward(
    d_y: Value,
    gain: Value,
    normal: Value,
    along_ones: Value,
    along_normal: Value,
    variance: Value,
    share: Value,
) -> Value:
    return (d_y * gain - (along_ones + normal * along_normal) * share) * (1 / sqrt(variance + NORM_EPSILON))


class LayerNorm(Layer):
    def tensors(self) -> dict[str, ParameterSpec]:
        return {
            f"{self.name}.weight": ParameterSpec((self.size,), centre=1.0),
            f"{self.name}.bias": ParameterSpec((self.size,)),
        }

    def forward(self, context: Context, *inputs: Array) -> tuple[Array, Backward]:
        (x,) = inputs
        backend = context.backend
        gain, bias = context.weights[f"{self.name}.weight"], context.weights[f"{self.name}.bias"]
        share = backend.constant(1 / self.size)
        mean, variance = context.zeros(1), context.zeros(1)
        output, normal = self.new_output(context), context.zeros(self.size)
        backend.sum(multiply, 1, mean, x, share)
        backend.sum(_squared_deviation, 1, variance, x, mean, share)
        backend.map(_normalise, [output, normal], x, mean, variance, gain, bias)

        def backward(d_output: Array) -> list[Array]:
            along_ones, along_normal, d_x = context.zeros(1), context.zeros(1), context.zeros(self.size)
            backend.sum(multiply, 1, along_ones, d_output, gain)
            backend.sum(_product, 1, along_normal, d_output, gain, normal)
            backend.map(
                _normalise_backward, d_x, d_output, gain, normal, along_ones, along_normal, variance, share
            )
            sum_into_gradient(context, f"{self.name}.weight", d_output, normal)
            sum_into_gradient(context, f"{self.name}.bias", d_output)
            return [d_x]

        return output, backward
