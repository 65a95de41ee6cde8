"""A model from the state dict of an embedding, a torch.nn.LSTM, GRU or RNN, and a linear output."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rnnlm.config.schema import BlankLines, LayerConfig, Mode
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.errors import InputError
from rnnlm.formats.torch_files import read_state_dict
from rnnlm.model.file import SavedModel, build_graph
from rnnlm.model.graph import WORDS

logger = logging.getLogger("rnnlm")

# The logit of an <unk> that the model was trained without: too low to take anything from the real words.
ADDED_UNK_LOGIT = -30.0


class _Toolkit(NamedTuple):
    embedding: str
    rnn: str
    output: str
    mode: Mode = "sentence"
    blank_lines: BlankLines = "skip"


_TOOLKITS = {
    "PyTorch's example": _Toolkit("encoder", "rnn", "decoder", "stream", "keep"),
    "icefall": _Toolkit("input_embedding", "rnn", "output_linear"),
    "ESPnet": _Toolkit("lm.encoder", "lm.rnn", "lm.decoder"),
}
# DistributedDataParallel and torch.compile put these before every name.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")


class _StateDict:
    """Hands each tensor out once, so that those left over can be named."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.left = {_WRAPPERS.sub("", name): tensor for name, tensor in read_state_dict(path).items()}

    def take(self, name: str, *shape: int | None) -> np.ndarray:
        """None in the shape stands for any size."""
        if name not in self.left:
            raise InputError(f"{self.path} has no tensor {name}")
        tensor = self.left.pop(name)
        fits = tensor.ndim == len(shape) and all(
            a in (None, b) for a, b in zip(shape, tensor.shape, strict=True)
        )
        if not fits or not tensor.size:
            needed = ", ".join(str(size or "any") for size in shape)
            raise InputError(
                f"{self.path}: {name} has the shape {list(tensor.shape)}, where [{needed}] would fit"
            )
        if not np.isfinite(tensor).all():
            raise InputError(f"{self.path}: {name} holds values that are not finite")
        return tensor

    def take_bias(self, name: str, size: int) -> np.ndarray:
        return self.take(name, size) if name in self.left else np.zeros(size, np.float32)


def import_model(path: Path, vocabulary: Vocabulary, nonlinearity: str | None = None) -> SavedModel:
    """`vocabulary` has the model's own ids. `nonlinearity` is torch.nn.RNN's, which no tensor shows."""
    source = _StateDict(path)
    toolkit = next((each for each in _TOOLKITS.values() if f"{each.embedding}.weight" in source.left), None)
    if toolkit is None:
        known = ", ".join(f"{each.embedding}.weight ({name})" for name, each in _TOOLKITS.items())
        raise InputError(f"{path} has none of {known}. Its tensors are {_some(source.left)}")

    embedding = source.take(f"{toolkit.embedding}.weight", None, None)
    words, width = embedding.shape
    _check_vocabulary(vocabulary, words, f"{path}: {toolkit.embedding}.weight")
    layers = [LayerConfig(name="embedding", type="embedding", inputs=(WORDS,), size=width)]
    tensors: dict[str, np.ndarray] = {}
    while len(layers) == 1 or f"{toolkit.rnn}.weight_ih_l{len(layers) - 1}" in source.left:
        name = f"rnn{len(layers) - 1}"
        keys, own = _recurrent(source, f"{toolkit.rnn}.{{}}_l{len(layers) - 1}", width, nonlinearity)
        layers.append(LayerConfig(name=name, inputs=(layers[-1].name,), **keys))
        tensors |= {f"{name}.{parameter}": tensor for parameter, tensor in own.items()}
        width = own["weight_hh"].shape[1]
    # A bidirectional layer would otherwise show only as a wrong shape further on.
    outputs = f"{toolkit.output}.weight", f"{toolkit.output}.bias"
    if unplaced := [name for name in source.left if name not in outputs]:
        raise InputError(f"{path}: there is no place in a model for {_some(unplaced)}")
    weight, bias = source.take(outputs[0], words, width), source.take_bias(outputs[1], words)
    tied = np.array_equal(weight, embedding)
    layers.append(LayerConfig(name="output", type="softmax", inputs=(layers[-1].name,), tied=tied))

    added = (0, vocabulary.appended)
    tensors["embedding.weight"] = np.pad(embedding, (added, (0, 0)))
    tensors["output.bias"] = np.pad(bias, added, constant_values=ADDED_UNK_LOGIT)
    if not tied:
        tensors["output.weight"] = np.pad(weight, (added, (0, 0)))
    return SavedModel(
        build_graph(tuple(layers), vocabulary), vocabulary, toolkit.mode, toolkit.blank_lines, tensors
    )


def _recurrent(
    source: _StateDict, pattern: str, inputs: int, nonlinearity: str | None
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """One layer's config keys and tensors. `pattern` gives a parameter's name in the source."""
    name = pattern.format
    tensors = {"weight_ih": source.take(name("weight_ih"), None, inputs)}
    rows = len(tensors["weight_ih"])
    tensors["weight_hh"] = source.take(name("weight_hh"), rows, None)
    units = outputs = tensors["weight_hh"].shape[1]
    projected = name("weight_hr") in source.left
    if projected:
        units = rows // 4
        tensors["weight_hr"] = source.take(name("weight_hr"), outputs, units)
    cells = {4 * units: "lstm", 3 * units: "gru", units: nonlinearity}
    if rows not in cells:
        raise InputError(f"{source.path}: {name('weight_hh')} is not an LSTM's, a GRU's or a plain RNN's")
    if (cell := cells[rows]) is None:
        raise InputError(
            f"{source.path}: {name('weight_hh')} is a plain RNN's: give --nonlinearity tanh or relu"
        )
    from_input, from_state = (source.take_bias(name(bias), rows) for bias in ("bias_ih", "bias_hh"))
    tensors |= (
        {"bias": from_input, "bias_hh": from_state} if cell == "gru" else {"bias": from_input + from_state}
    )
    return {"type": cell, "size": units, "proj_size": outputs if projected else None}, tensors


def _check_vocabulary(vocabulary: Vocabulary, rows: int, tensor: str) -> None:
    if (listed := len(vocabulary) - vocabulary.appended) != rows:
        raise InputError(f"{tensor} has {rows:,} rows, but the vocabulary has {listed:,} entries")
    if vocabulary.eos >= rows:
        raise InputError("the vocabulary has no entry that ends a sentence, such as <eos>, <sos/eos> or </s>")
    if vocabulary.unk >= rows:
        logger.warning(
            "warning: the vocabulary has no <unk>, so unknown words will get almost no probability"
        )


def _some(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
