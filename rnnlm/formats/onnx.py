"""A model as an ONNX graph of standard operators, with its state passed in and out."""

import base64
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rnnlm import __version__
from rnnlm.errors import InputError, import_extra
from rnnlm.files import write_outputs
from rnnlm.model.feedforward import NORM_EPSILON
from rnnlm.model.file import BEST_MODEL, SavedModel
from rnnlm.model.graph import WORDS
from rnnlm.model.layer import Layer
from rnnlm.model.outputs.base import Output
from rnnlm.model.outputs.classes import ClassOutput
from rnnlm.model.recurrent import Recurrent

OPSET, IR_VERSION = 17, 8
LOGPROBS = "logprobs"
# Protocol buffers end at 2 GiB.
MOST_PARAMETERS = 500_000_000

# The operator, our gates in its order, and its attributes.
_CELLS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "tanh": ("RNN", [0], {"activations": ["Tanh"]}),
    "relu": ("RNN", [0], {"activations": ["Relu"]}),
    "sigmoid": ("RNN", [0], {"activations": ["Sigmoid"]}),
}


def export_onnx(model_path: Path, out: Path) -> None:
    saved = SavedModel.read(model_path)
    if saved.graph.parameter_count > MOST_PARAMETERS:
        raise InputError(f"{model_path} has over {MOST_PARAMETERS:,} parameters, too many for an ONNX file")
    write_outputs({out: _Builder(saved).build().SerializeToString()}, [model_path, model_path / BEST_MODEL])


class _Builder:
    """Values between layers are [time, batch, size]."""

    def __init__(self, saved: SavedModel) -> None:
        self._onnx = import_extra("onnx", "onnx")
        self._saved = saved
        self._nodes: list[Any] = []
        self._constants: dict[str, Any] = {}
        self._inputs = [self._port(WORDS, ["time", "batch"], "INT64")]
        self._outputs = [self._port(LOGPROBS, ["time", "batch", len(saved.vocabulary)])]

    def build(self) -> Any:
        helper, vocabulary = self._onnx.helper, self._saved.vocabulary
        values = {WORDS: WORDS}
        for name, layer in self._saved.graph.layers.items():
            values[name] = self._layer(layer, *(values[source] for source in layer.config.inputs))
        self._nodes.append(helper.make_node("Identity", [values[self._saved.graph.output.name]], [LOGPROBS]))
        graph = helper.make_graph(self._nodes, "rnnlm", self._inputs, self._outputs, self._constants.values())
        model = helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="rnnlm",
            producer_version=__version__,
        )
        metadata = {"vocabulary": json.dumps(vocabulary.words), "unit": vocabulary.unit}
        if vocabulary.sentencepiece_model:
            metadata["sentencepiece_model"] = base64.b64encode(vocabulary.sentencepiece_model).decode()
        helper.set_model_props(model, metadata)
        return model

    def _layer(self, layer: Layer, *inputs: str) -> str:
        if isinstance(layer, Recurrent):
            return self._recurrent(layer, *inputs)
        if isinstance(layer, Output):
            return self._output(layer, *inputs)
        weight, bias = f"{layer.name}.weight", f"{layer.name}.bias"
        builders: dict[str, Callable[[], str]] = {
            "embedding": lambda: self._node("Gather", self._tensor(weight), *inputs),
            "linear": lambda: self._linear(inputs[0], weight, bias),
            "concat": lambda: self._node("Concat", *inputs, axis=2),
            "add": lambda: self._node("Sum", *inputs),
            "layer_norm": lambda: self._node(
                "LayerNormalization", *inputs, self._tensor(weight), self._tensor(bias), epsilon=NORM_EPSILON
            ),
            "dropout": lambda: inputs[0],
            "penalty": lambda: inputs[0],
        }
        return builders[layer.config.type]()

    def _linear(self, x: str, weight: str, bias: str) -> str:
        product = self._node("MatMul", x, self._node("Transpose", self._tensor(weight)))
        return self._node("Add", product, self._tensor(bias)) if bias in self._saved.tensors else product

    def _recurrent(self, layer: Recurrent, x: str) -> str:
        if layer.config.type not in _CELLS:
            raise InputError(f"layer '{layer.name}': ONNX has no operator for a {layer.config.type} cell")
        operator, order, attributes = _CELLS[layer.config.type]

        def reordered(name: str) -> np.ndarray:
            return np.concatenate(np.array(np.split(self._saved.tensors[name], len(order)))[order])

        biases = [*map(reordered, layer.bias_names), np.zeros(len(order) * layer.size, np.float32)][:2]
        weights = (
            reordered(f"{layer.name}.weight_ih"),
            reordered(f"{layer.name}.weight_hh"),
            np.concatenate(biases),
        )
        # ONNX has an axis for directions: the first of weights and states, and the second of the output.
        first, second = self._constant(np.array([0])), self._constant(np.array([1]))
        states = [f"{layer.name}.{letter}" for letter in "hc"[: layer.cell.states]]
        output, *ends = self._results(
            operator,
            1 + len(states),
            x,
            *(self._constant(weight[None]) for weight in weights),
            "",
            *(self._node("Unsqueeze", state, first) for state in states),
            hidden_size=layer.size,
            **attributes,
        )
        for state, end in zip(states, ends, strict=True):
            self._inputs.append(self._port(state, ["batch", layer.size]))
            self._outputs.append(self._port(f"{state}.next", ["batch", layer.size]))
            self._nodes.append(self._onnx.helper.make_node("Squeeze", [end, first], [f"{state}.next"]))
        return self._node("Squeeze", output, second)

    def _output(self, layer: Output, x: str) -> str:
        if layer.logit_tensors:
            return self._node("LogSoftmax", self._linear(x, *layer.logit_tensors), axis=2)
        if not isinstance(layer, ClassOutput):
            raise InputError(f"layer '{layer.name}': a {layer.config.type} output cannot be exported")
        logits = self._linear(x, *layer.names)
        sizes = np.diff(layer.starts).astype(np.int64)
        parts = self._results("Split", len(sizes), logits, self._constant(sizes), axis=2)
        within = self._node("Concat", *(self._node("LogSoftmax", part, axis=2) for part in parts), axis=2)
        classes = self._node("LogSoftmax", self._linear(x, *layer.class_names), axis=2)
        return self._node(
            "Add", within, self._node("Gather", classes, self._constant(layer.class_of), axis=2)
        )

    def _port(self, name: str, shape: list[str | int], kind: str = "FLOAT") -> Any:
        return self._onnx.helper.make_tensor_value_info(name, getattr(self._onnx.TensorProto, kind), shape)

    def _tensor(self, name: str) -> str:
        return name if name in self._constants else self._constant(self._saved.tensors[name], name)

    def _constant(self, array: np.ndarray, name: str | None = None) -> str:
        name = name or f"constant/{len(self._constants)}"
        self._constants[name] = self._onnx.numpy_helper.from_array(array, name)
        return name

    def _node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self._results(operator, 1, *inputs, **attributes)[0]

    def _results(self, operator: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        names = [f"{operator}/{len(self._nodes)}/{index}" for index in range(count)]
        self._nodes.append(self._onnx.helper.make_node(operator, inputs, names, **attributes))
        return names
