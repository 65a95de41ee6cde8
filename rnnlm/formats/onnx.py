"""ONNX files: our own layout of inputs and outputs, and the two that sherpa-onnx reads."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rnnlm import __version__
from rnnlm.errors import InputError
from rnnlm.files import write_outputs
from rnnlm.formats.onnx_network import OnnxNetwork, State, layer_states
from rnnlm.model.file import BEST_MODEL, SavedModel

OPSET, IR_VERSION = 17, 8
# Protocol buffers end at 2 GiB.
MOST_PARAMETERS = 500_000_000


def export_onnx(model_path: Path, out: Path, layout: str = "onnx") -> None:
    saved = SavedModel.read(model_path)
    if saved.graph.parameter_count > MOST_PARAMETERS:
        raise InputError(f"{model_path} has over {MOST_PARAMETERS:,} parameters, too many for an ONNX file")
    if layout != "onnx" and not saved.vocabulary.fixed_ids:
        raise InputError(
            f"{model_path} has ids of its own, and sherpa-onnx would pass it the recogniser's ids: "
            "train with data.vocab set to the recogniser's SentencePiece model or tokens.txt"
        )
    file = _File(saved)
    {"onnx": _plain, "sherpa-online": _sherpa_online, "sherpa-offline": _sherpa_offline}[layout](file)
    write_outputs({out: file.serialise()}, [model_path, model_path / BEST_MODEL])


class _File(OnnxNetwork):
    """A network with its ports, in the order in which they are declared."""

    def __init__(self, saved: SavedModel) -> None:
        super().__init__(saved)
        vocabulary = saved.vocabulary
        self.states = [state for layer in saved.graph.layers.values() for state in layer_states(layer)]
        self.metadata = {"vocabulary": json.dumps(vocabulary.words), "unit": vocabulary.unit}
        if vocabulary.sentencepiece_model:
            self.metadata["sentencepiece_model"] = base64.b64encode(vocabulary.sentencepiece_model).decode()
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def input(self, name: str, shape: Sequence[str | int], kind: str = "FLOAT") -> str:
        self._inputs.append(self.port(name, shape, kind))
        return name

    def output(self, name: str, shape: Sequence[str | int], value: str) -> None:
        self.nodes.append(self.onnx.helper.make_node("Identity", [value], [name]))
        self._outputs.append(self.port(name, shape))

    def serialise(self) -> bytes:
        helper = self.onnx.helper
        model = helper.make_model(
            helper.make_graph(self.nodes, "rnnlm", self._inputs, self._outputs, self.constants.values()),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="rnnlm",
            producer_version=__version__,
        )
        helper.set_model_props(model, self.metadata)
        return model.SerializeToString()


def _plain(file: _File) -> None:
    words = file.input("words", ["time", "batch"], "INT64")
    x, ends = file.body(
        words, {state: file.input(state.name, ["batch", state.size]) for state in file.states}
    )
    file.output("logprobs", ["time", "batch", len(file.saved.vocabulary)], file.logprobs(x))
    for state, end in ends.items():
        file.output(f"{state.name}.next", ["batch", state.size], end)


def _sherpa_online(file: _File) -> None:
    """The distribution after the last id.

    sherpa-onnx only starts `h0` and `c0` at zero and hands them back. So any model fits: its states go into
    the two by turns, each padded to the widest.
    """
    slots = file.states + [State("unused", 1)] * (len(file.states) % 2 if file.states else 2)
    layers, width = len(slots) // 2, max(state.size for state in slots)
    x = file.input("x", ["N", "L"], "INT64")
    stacks = [file.input(name, [layers, "N", width]) for name in ("h0", "c0")]
    starts = {}
    for number, state in enumerate(slots):
        padded = file.node("Gather", stacks[number % 2], file.integers(number // 2))
        starts[state] = file.node("Slice", padded, *map(file.integers, ([0], [state.size], [1])))
    features, ends = file.body(file.node("Transpose", x), starts)
    logprobs = file.logprobs(file.node("Gather", features, file.integers(-1)))
    file.output("log_softmax", ["N", len(file.saved.vocabulary)], logprobs)

    def stacked(state: State) -> str:
        padded = file.node("Pad", (starts | ends)[state], file.integers([0, 0, 0, width - state.size]))
        return file.node("Unsqueeze", padded, file.integers([0]))

    for name, own in (("next_h0", slots[::2]), ("next_c0", slots[1::2])):
        file.output(name, [layers, "N", width], file.node("Concat", *map(stacked, own), axis=0))
    numbers = {"num_layers": layers, "hidden_size": width, "sos_id": file.saved.vocabulary.eos}
    file.metadata |= {name: str(number) for name, number in numbers.items()}


def _sherpa_offline(file: _File) -> None:
    """The cost of each whole sentence. They come without markers, and padded."""
    x, lengths = file.input("x", ["N", "L"], "INT64"), file.input("x_lens", ["N"], "INT64")
    node, integers = file.node, file.integers
    eos, by_time = integers(file.saved.vocabulary.eos), node("Transpose", x)
    words = node("Pad", by_time, integers([1, 0, 0, 0]), eos)
    steps = node("Range", integers(0), node("Gather", node("Shape", words), integers(0)), integers(1))
    steps = node("Unsqueeze", steps, integers([1]))
    targets = node("Where", node("Less", steps, lengths), node("Pad", by_time, integers([0, 0, 1, 0])), eos)

    def zeros(state: State) -> str:
        return node("ConstantOfShape", node("Concat", node("Shape", lengths), integers([state.size]), axis=0))

    features, _ = file.body(words, {state: zeros(state) for state in file.states})
    last_axis = integers([2])
    scores = node("GatherElements", file.logprobs(features), node("Unsqueeze", targets, last_axis), axis=2)
    costs = node("Neg", node("Squeeze", scores, last_axis))
    counted = node(
        "Where", node("LessOrEqual", steps, lengths), costs, file.constant(np.zeros((), np.float32))
    )
    file.output("nll", ["N"], node("ReduceSum", counted, integers([0]), keepdims=0))
