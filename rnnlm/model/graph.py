"""From a config to a checked, ordered graph of layers."""

import graphlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from rnnlm.config.schema import LayerConfig, ModelSettings
from rnnlm.errors import InputError
from rnnlm.model.cells import CELLS
from rnnlm.model.dropout import Dropout, Penalty
from rnnlm.model.feedforward import Activation, Add, Concat, Embedding, LayerNorm, Linear, Multiply
from rnnlm.model.layer import Layer, Lexicon
from rnnlm.model.mogrifier import Mogrifier
from rnnlm.model.outputs.base import Output
from rnnlm.model.outputs.classes import ClassOutput
from rnnlm.model.outputs.mixture import MixtureOutput
from rnnlm.model.outputs.sampled import SampledOutput
from rnnlm.model.outputs.softmax import SoftmaxOutput
from rnnlm.model.parameters import ParameterSpec
from rnnlm.model.qrnn import Qrnn
from rnnlm.model.recurrent import Recurrent

WORDS = "words"
LAYER_TYPES: dict[str, type[Layer]] = {
    "embedding": Embedding,
    "linear": Linear,
    "dropout": Dropout,
    "concat": Concat,
    "add": Add,
    "multiply": Multiply,
    "activation": Activation,
    "mogrifier": Mogrifier,
    "qrnn": Qrnn,
    "mixture": MixtureOutput,
    "layer_norm": LayerNorm,
    "penalty": Penalty,
    "softmax": SoftmaxOutput,
    "class": ClassOutput,
    "sampled": SampledOutput,
} | dict.fromkeys(CELLS, Recurrent)


# The keys of the shorthand that only these cells and outputs read.
OWN_KEYS = {
    "mogrifier": ("rounds", "rank"),
    "class": ("classes",),
    "sampled": ("samples",),
    "mixture": ("mixtures", "latent_dropout"),
}


def _projection(source: str, size: int) -> LayerConfig:
    """What brings the input of a tied output to the embedding's size."""
    return LayerConfig(name="projection", type="linear", inputs=(source,), size=size, bias=False)


def layer_configs(model: ModelSettings) -> tuple[LayerConfig, ...]:
    """The layers that a config names, or else those that its shorthand stands for."""
    if model.layers is not None:
        return model.layers
    layers: list[LayerConfig] = []

    def stack(name: str, kind: Any, **keys: Any) -> None:
        keys |= {key: getattr(model, key) for key in OWN_KEYS.get(kind, ())}
        layers.append(
            LayerConfig(name=name, type=kind, inputs=(layers[-1].name if layers else WORDS,), **keys)
        )

    def drop(name: str, rate: float | None) -> None:
        if rate := model.dropout if rate is None else rate:
            stack(f"{name}_dropout", "dropout", rate=rate, locked=model.locked_dropout)

    stack("embedding", "embedding", size=model.embedding, word_dropout=model.word_dropout)
    if model.layer_norm:
        stack("embedding_norm", "layer_norm")
    drop("embedding", model.input_dropout)
    sizes = (model.hidden,) if isinstance(model.hidden, int) else model.hidden
    outputs = []
    for index, size in enumerate(sizes):
        last = index + 1 == len(sizes)
        keys = {key: getattr(model, key) for key in ("proj_size", "weight_dropout", "state_dropout")}
        if model.cell == "qrnn" and index == 0:
            keys["kernel_size"] = 2
        stack(f"rnn{index}", model.cell, size=size, **keys)
        if last and model.tar:
            stack("tar", "penalty", tar=model.tar)
        outputs.append(layers[-1].name)
        if not (last and model.sum_layers):
            drop(f"rnn{index}", model.output_dropout if last else None)
    if model.sum_layers:
        layers.append(LayerConfig(name="sum", type="add", inputs=tuple(outputs)))
        drop(f"rnn{len(sizes) - 1}", model.output_dropout)
    if model.ar:
        stack("ar", "penalty", ar=model.ar)
    if model.tied and model.output != "mixture" and (model.proj_size or sizes[-1]) != model.embedding:
        layers.append(_projection(layers[-1].name, model.embedding))
    if model.layer_norm:
        stack("output_norm", "layer_norm")
    stack("output", model.output, tied=model.tied)
    return tuple(layers)


def class_count(layers: Sequence[LayerConfig]) -> int | None:
    """How many word classes the vocabulary should have, if the output needs any."""
    return layers[-1].classes if layers and layers[-1].type == "class" else None


class Graph:
    """Layers in an order that runs, the output last. `configs` rebuilds the same graph."""

    def __init__(self, configs: Sequence[LayerConfig], lexicon: Lexicon) -> None:
        self.layers: dict[str, Layer] = {}
        *body, last = _ordered(configs)
        for config in body:
            self._add(config, lexicon)
        output = self._add(self._tie(last, lexicon) if last.tied else last, lexicon)
        assert isinstance(output, Output)
        self.output = output
        for name, layer in self.layers.items():
            readers = [reader for reader in self.layers.values() if name in reader.config.inputs]
            layer.only_multiplied = all(reader.multiplies_input for reader in readers)
            if isinstance(layer, Recurrent):
                layer.embedding = self._table_behind(layer)
        multiplied = {layer.table for layer in self.layers.values() if layer.most_rows_used(1) is None}
        # The tensors with a row for each word of which a training step uses only some.
        self.tables = sorted(
            {layer.table for layer in self.layers.values() if layer.table and layer.table not in multiplied}
        )
        self.tensors = {
            name: replace(tensor, sparse=name in self.tables)
            for layer in self.layers.values()
            for name, tensor in layer.tensors().items()
        }

    @property
    def configs(self) -> tuple[LayerConfig, ...]:
        return tuple(layer.config for layer in self.layers.values())

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    def most_rows_used(self, tokens: int) -> dict[str, int]:
        """Of each table, by a training step on this many tokens."""
        most = dict.fromkeys(self.tables, 0)
        for layer in self.layers.values():
            if layer.table in most:
                most[layer.table] = min(
                    self.output.size, most[layer.table] + (layer.most_rows_used(tokens) or 0)
                )
        return most

    def starting_tensors(self, init_range: float | None, unigram: bool = True) -> dict[str, ParameterSpec]:
        """The tensors, all but layer norm's drawn from ±init_range when that is given.

        Otherwise the output starts as the unigram model, or without `unigram` as the uniform one.
        """
        if init_range is None:
            flat = {name: replace(tensor, centre=0.0) for name, tensor in self.output.tensors().items()}
            return self.tensors if unigram else self.tensors | flat
        return {
            name: tensor if isinstance(layer, LayerNorm) else replace(tensor, spread=init_range, centre=0.0)
            for layer in self.layers.values()
            for name, tensor in layer.tensors().items()
        }

    def _table_behind(self, layer: Layer) -> str | None:
        source = self.layers[layer.config.inputs[0]]
        if isinstance(source, Dropout):
            return self._table_behind(source)
        return f"{source.name}.weight" if isinstance(source, Embedding) else None

    def _add(self, config: LayerConfig, lexicon: Lexicon) -> Layer:
        sizes = [len(lexicon) if name == WORDS else self.layers[name].size for name in config.inputs]
        self.layers[config.name] = LAYER_TYPES[config.type](config, sizes, lexicon)
        return self.layers[config.name]

    def _tie(self, output: LayerConfig, lexicon: Lexicon) -> LayerConfig:
        """Name the embedding that the output shares, and project to its size if need be."""
        embeddings = [
            layer
            for layer in self.layers.values()
            if isinstance(layer, Embedding) and output.tied in (True, layer.name)
        ]
        if len(embeddings) != 1:
            raise InputError(f"layer '{output.name}': tied must be the name of one embedding layer")
        (embedding,) = embeddings
        last = self.layers[output.inputs[0]]
        if output.type == "mixture":
            if output.size not in (None, embedding.size):
                raise InputError(f"layer '{output.name}' is tied, so its size must be {embedding.size}")
            output = structs.replace(output, size=embedding.size)
        elif last.size != embedding.size:
            if "projection" in (*self.layers, output.name):
                raise InputError(
                    f"layer '{output.name}' is tied, so its input must have size {embedding.size}"
                )
            output = structs.replace(
                output, inputs=(self._add(_projection(last.name, embedding.size), lexicon).name,)
            )
        return structs.replace(output, tied=embedding.name)


def _ordered(configs: Sequence[LayerConfig]) -> list[LayerConfig]:
    by_name: dict[str, LayerConfig] = {}
    for config in configs:
        if config.name in by_name or config.name == WORDS:
            raise InputError(f"model.layers: the name '{config.name}' is already taken")
        by_name[config.name] = config
    if not configs or not issubclass(LAYER_TYPES[configs[-1].type], Output):
        raise InputError("model.layers: the last layer must be a softmax, class, sampled or mixture output")
    read = {name for config in configs for name in config.inputs}
    for config in configs:
        _check_keys(config)
        _check_inputs(config, by_name)
    for config in configs[:-1]:
        if issubclass(LAYER_TYPES[config.type], Output):
            raise InputError(f"layer '{config.name}': only the last layer can be an output")
        if config.name not in read:
            raise InputError(f"layer '{config.name}' is not the input of any layer")
    try:
        order = graphlib.TopologicalSorter({config.name: config.inputs for config in configs}).static_order()
        return [by_name[name] for name in order if name != WORDS]
    except graphlib.CycleError as error:
        raise InputError(f"model.layers has a cycle: {' -> '.join(error.args[1])}") from error


def _check_keys(config: LayerConfig) -> None:
    kind = LAYER_TYPES[config.type]
    for key in structs.fields(config):
        given = getattr(config, key.name) != key.default
        if given and not key.required and key.name not in kind.keys:
            raise InputError(f"layer '{config.name}': type {config.type} takes no '{key.name}'")
        if not given and key.name in kind.required_keys:
            raise InputError(f"layer '{config.name}': type {config.type} needs '{key.name}'")


def _check_inputs(config: LayerConfig, by_name: dict[str, LayerConfig]) -> None:
    if not config.inputs or (len(config.inputs) > 1 and not LAYER_TYPES[config.type].many_inputs):
        raise InputError(f"layer '{config.name}': type {config.type} cannot have {len(config.inputs)} inputs")
    for name in config.inputs:
        if name != WORDS and name not in by_name:
            raise InputError(f"layer '{config.name}': there is no layer '{name}' to read")
        if (name == WORDS) != (config.type == "embedding"):
            raise InputError(f"layer '{config.name}': embedding layers read '{WORDS}', and no others do")
