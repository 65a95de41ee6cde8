"""A model's layers as standard ONNX operators. Values between layers are [time, batch, size]."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rnnlm.errors import InputError, import_extra
from rnnlm.model.feedforward import NORM_EPSILON
from rnnlm.model.file import SavedModel
from rnnlm.model.graph import WORDS
from rnnlm.model.layer import Layer
from rnnlm.model.mogrifier import Mogrifier
from rnnlm.model.outputs.base import Output
from rnnlm.model.outputs.classes import ClassOutput
from rnnlm.model.outputs.mixture import MixtureOutput
from rnnlm.model.qrnn import Qrnn
from rnnlm.model.recurrent import Recurrent

# The operator, our gates in its order, and its attributes.
_CELLS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "tanh": ("RNN", [0], {"activations": ["Tanh"]}),
    "relu": ("RNN", [0], {"activations": ["Relu"]}),
    "sigmoid": ("RNN", [0], {"activations": ["Sigmoid"]}),
}


class State(NamedTuple):
    """One array, [batch, size], that a layer carries through time."""

    name: str
    size: int


def layer_states(layer: Layer) -> list[State]:
    if isinstance(layer, Mogrifier):
        return [State(f"{layer.name}.{letter}", layer.size) for letter in "hc"]
    if isinstance(layer, Qrnn):
        states = [State(f"{layer.name}.c", layer.size), State(f"{layer.name}.x", layer.input_sizes[0])]
        return states[: layer.config.kernel_size]
    if not isinstance(layer, Recurrent):
        return []
    return [State(f"{layer.name}.h", layer.size), State(f"{layer.name}.c", layer.units)][: layer.cell.states]


class OnnxNetwork:
    """Collects `nodes` and `constants`. A value is known by its name."""

    def __init__(self, saved: SavedModel) -> None:
        self.onnx = import_extra("onnx", "onnx")
        self.saved = saved
        self.nodes: list[Any] = []
        self.constants: dict[str, Any] = {}
        self._numbers = itertools.count()

    def body(self, words: str, states: dict[State, str]) -> tuple[str, dict[State, str]]:
        """From ids, [time, batch], and the states before them to the output's input and the states after."""
        *layers, output = self.saved.graph.layers.values()
        values = {WORDS: words}
        ends: dict[State, str] = {}
        for layer in layers:
            inputs = [values[source] for source in layer.config.inputs]
            if own := layer_states(layer):
                values[layer.name], *last = self._recurrent(
                    layer, inputs[0], [states[state] for state in own]
                )
                ends |= dict(zip(own, last, strict=True))
            else:
                values[layer.name] = self._feedforward(layer, *inputs)
        return values[output.config.inputs[0]], ends

    def logprobs(self, x: str) -> str:
        """ln P of every word, along the last axis."""
        layer: Output = self.saved.graph.output
        if layer.logit_tensors:
            return self.node("LogSoftmax", self._linear(x, *layer.logit_tensors))
        if isinstance(layer, MixtureOutput):
            return self._mixture(layer, x)
        if not isinstance(layer, ClassOutput):
            raise InputError(f"layer '{layer.name}': a {layer.config.type} output cannot be exported")
        sizes = np.diff(layer.starts)
        parts = self.results(
            "Split", len(sizes), self._linear(x, *layer.names), self.integers(sizes), axis=-1
        )
        within = self.node("Concat", *(self.node("LogSoftmax", part) for part in parts), axis=-1)
        classes = self.node("LogSoftmax", self._linear(x, *layer.class_names))
        return self.node("Add", within, self.node("Gather", classes, self.integers(layer.class_of), axis=-1))

    def _mixture(self, layer: MixtureOutput, x: str) -> str:
        (prior, *latent_names), count = layer.mixture_names, layer.config.mixtures
        latents = self.results("Split", count, self.node("Tanh", self._linear(x, *latent_names)), axis=-1)
        log_priors = self.results("Split", count, self.node("LogSoftmax", self._linear(x, prior)), axis=-1)
        terms = [
            self.node("Add", log_prior, self.node("LogSoftmax", self._linear(latent, *layer.names)))
            for log_prior, latent in zip(log_priors, latents, strict=True)
        ]
        top = self.node("Max", *terms)
        total = self.node("Sum", *(self.node("Exp", self.node("Sub", term, top)) for term in terms))
        return self.node("Add", top, self.node("Log", total))

    def _feedforward(self, layer: Layer, *inputs: str) -> str:
        weight, bias = f"{layer.name}.weight", f"{layer.name}.bias"
        builders: dict[str, Callable[[], str]] = {
            "embedding": lambda: self.node("Gather", self._tensor(weight), *inputs),
            "linear": lambda: self._linear(inputs[0], weight, bias),
            "concat": lambda: self.node("Concat", *inputs, axis=2),
            "add": lambda: self.node("Sum", *inputs),
            "multiply": lambda: functools.reduce(functools.partial(self.node, "Mul"), inputs),
            "activation": lambda: self.node(str(layer.config.function).capitalize(), *inputs),
            "layer_norm": lambda: self.node(
                "LayerNormalization", *inputs, self._tensor(weight), self._tensor(bias), epsilon=NORM_EPSILON
            ),
            "dropout": lambda: inputs[0],
            "penalty": lambda: inputs[0],
        }
        if layer.config.type not in builders:
            raise InputError(f"layer '{layer.name}': a {layer.config.type} layer cannot be exported")
        return builders[layer.config.type]()

    def _linear(self, x: str, weight: str, bias: str = "") -> str:
        product = self.node("MatMul", x, self.node("Transpose", self._tensor(weight)))
        return self.node("Add", product, self._tensor(bias)) if bias in self.saved.tensors else product

    def _recurrent(self, layer: Layer, x: str, states: list[str]) -> list[str]:
        """The output, and then the last states."""
        if isinstance(layer, Mogrifier):
            return self._mogrifier(layer, x, states)
        if isinstance(layer, Qrnn):
            return self._qrnn(layer, x, states)
        assert isinstance(layer, Recurrent)
        if layer.config.proj_size:
            return self._projected_lstm(layer, x, states)
        if layer.config.type not in _CELLS:
            raise InputError(f"layer '{layer.name}': ONNX has no operator for a {layer.config.type} cell")
        operator, order, attributes = _CELLS[layer.config.type]

        def reordered(name: str) -> np.ndarray:
            return np.concatenate(np.array(np.split(self.saved.tensors[name], len(order)))[order])

        biases = [*map(reordered, layer.bias_names), np.zeros(len(order) * layer.size, np.float32)][:2]
        weights = (
            reordered(f"{layer.name}.weight_ih"),
            reordered(f"{layer.name}.weight_hh"),
            np.concatenate(biases),
        )
        # ONNX has an axis for directions: the first of weights and states, and the second of the output.
        first, second = self.integers([0]), self.integers([1])
        output, *ends = self.results(
            operator,
            1 + len(states),
            x,
            *(self.constant(weight[None]) for weight in weights),
            "",
            *(self.node("Unsqueeze", state, first) for state in states),
            hidden_size=layer.size,
            **attributes,
        )
        return [self.node("Squeeze", output, second), *(self.node("Squeeze", end, first) for end in ends)]

    def _projected_lstm(self, layer: Recurrent, x: str, states: list[str]) -> list[str]:
        name = layer.name

        def step(from_input: str, h: str, c: str) -> list[str]:
            gates = self.node("Add", from_input, self._linear(h, f"{name}.weight_hh"))
            i, f, g, o = self.results("Split", 4, gates, axis=-1)
            i, f, o = (self.node("Sigmoid", gate) for gate in (i, f, o))
            c = self.node("Add", self.node("Mul", f, c), self.node("Mul", i, self.node("Tanh", g)))
            h = self._linear(self.node("Mul", o, self.node("Tanh", c)), f"{name}.weight_hr")
            return [h, h, c]

        return self._loop(step, self._linear(x, f"{name}.weight_ih", f"{name}.bias"), states)

    def _mogrifier(self, layer: Mogrifier, x: str, states: list[str]) -> list[str]:
        name, node = layer.name, self.node
        one, two = (self.constant(np.array(number, np.float32)) for number in (1, 2))

        def step(x: str, h: str, c: str) -> list[str]:
            latest = [x, h]
            for number in range(layer.config.rounds):
                down, up, bias = layer.round_names(number)
                gate = node("Sigmoid", self._linear(self._linear(latest[1 - number % 2], down), up, bias))
                latest[number % 2] = node("Mul", latest[number % 2], node("Mul", two, gate))
            from_x = self._linear(latest[0], f"{name}.weight_ih", f"{name}.bias")
            i, f, g, o = self.results(
                "Split", 4, node("Add", from_x, self._linear(latest[1], f"{name}.weight_hh")), axis=-1
            )
            i, f, o = (node("Sigmoid", gate) for gate in (i, f, o))
            c = node(
                "Add", node("Mul", f, c), node("Mul", node("Min", i, node("Sub", one, f)), node("Tanh", g))
            )
            h = node("Mul", o, node("Tanh", c))
            return [h, h, c]

        return self._loop(step, x, states)

    def _qrnn(self, layer: Qrnn, x: str, states: list[str]) -> list[str]:
        node = self.node

        def step(x: str, c: str, *before: str) -> list[str]:
            gates = self._linear(
                node("Concat", x, *before, axis=-1), f"{layer.name}.weight", f"{layer.name}.bias"
            )
            z, f, o = self.results("Split", 3, gates, axis=-1)
            z = node("Tanh", z)
            c = node("Add", z, node("Mul", node("Sigmoid", f), node("Sub", c, z)))
            return [node("Mul", node("Sigmoid", o), c), c, *[x] * len(before)]

        return self._loop(step, x, states)

    def _loop(self, step: Callable[..., list[str]], x: str, states: list[str]) -> list[str]:
        """For cells that ONNX lacks. `step` goes from an input and the states to an output and the states."""
        helper, outer, self.nodes = self.onnx.helper, self.nodes, []
        x_now, *before = (self._name("step") for _ in range(1 + len(states)))
        output, *after = (self.node("Identity", value) for value in step(x_now, *before))
        inputs, outputs = (
            [self.port(name, None) for name in names] for names in ([*before, x_now], [*after, output])
        )
        body, self.nodes = helper.make_graph(self.nodes, self._name("cell"), inputs, outputs), outer
        *ends, output = self.results("Scan", 1 + len(states), *states, x, body=body, num_scan_inputs=1)
        return [output, *ends]

    def port(self, name: str, shape: Sequence[str | int] | None, kind: str = "FLOAT") -> Any:
        return self.onnx.helper.make_tensor_value_info(name, getattr(self.onnx.TensorProto, kind), shape)

    def integers(self, values: ArrayLike) -> str:
        return self.constant(np.array(values, np.int64))

    def constant(self, array: np.ndarray, name: str | None = None) -> str:
        name = name or self._name("constant")
        self.constants[name] = self.onnx.numpy_helper.from_array(array, name)
        return name

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.results(operator, 1, *inputs, **attributes)[0]

    def results(self, operator: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        names = [self._name(operator) for _ in range(count)]
        self.nodes.append(self.onnx.helper.make_node(operator, inputs, names, **attributes))
        return names

    def _tensor(self, name: str) -> str:
        return name if name in self.constants else self.constant(self.saved.tensors[name], name)

    def _name(self, kind: str) -> str:
        return f"{kind}/{next(self._numbers)}"
