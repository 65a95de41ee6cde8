"""train.init_from: the [model] keys and the weights that a new run takes from a trained model."""

from typing import Any, get_args

import msgspec
import numpy as np

from rnnlm.config.keys import FIXED_DEFAULTS, SHORTHAND_KEYS, Values, nest
from rnnlm.config.schema import CellName, LayerConfig, ModelSettings
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.errors import InputError
from rnnlm.model.file import SavedModel
from rnnlm.model.graph import OWN_KEYS, Graph, layer_configs
from rnnlm.model.outputs.classes import ClassOutput
from rnnlm.model.outputs.softmax import WordLogits

Arrays = dict[str, np.ndarray]


def inherited_keys(source: Graph, given: Values) -> Values:
    """The source as [model] keys, such that each key that is `given` changes only what it names."""
    if "model.layers" in given:
        return {}
    keys = _as_shorthand(source)
    settings = msgspec.convert(nest(keys)["model"], ModelSettings)
    if Graph(layer_configs(settings), source.output.lexicon).configs == source.configs:
        return keys
    layers = [*msgspec.to_builtins(source.configs)]
    for key in sorted(SHORTHAND_KEYS & given.keys(), key=lambda key: key != "model.output"):
        _set_in_layers(layers, source, key.removeprefix("model."), given[key])
    return {"model.layers": layers}


def _as_shorthand(graph: Graph) -> Values:
    """Right only if the shorthand can express the graph."""
    configs, output = {config.name: config for config in graph.configs}, graph.output.config
    absent = LayerConfig(name="absent", type="dropout", inputs=(), rate=0.0)
    recurrent = [config for config in graph.configs if config.type in get_args(CellName)] or [absent]
    embedding = configs.get("embedding", absent)
    dropouts = [configs.get(f"{layer.name}_dropout", absent) for layer in (embedding, *recurrent)]
    first, between, last = dropouts[0].rate, dropouts[1].rate, dropouts[-1].rate
    keys = {
        "cell": None if recurrent[0] is absent else recurrent[0].type,
        "embedding": embedding.size,
        "hidden": [layer.size or 1 for layer in recurrent],
        "proj_size": recurrent[0].proj_size,
        "dropout": between,
        "input_dropout": None if first == between else first,
        "output_dropout": None if last == between else last,
        "locked_dropout": any(layer.locked for layer in dropouts),
        "word_dropout": embedding.word_dropout,
        "weight_dropout": recurrent[0].weight_dropout,
        "state_dropout": recurrent[0].state_dropout,
        "sum_layers": "sum" in configs,
        "ar": configs.get("ar", absent).ar,
        "tar": configs.get("tar", absent).tar,
        "layer_norm": "output_norm" in configs,
        "tied": bool(output.tied),
        "output": output.type,
    }
    keys |= {
        key: getattr(layer, key) for layer in (recurrent[0], output) for key in OWN_KEYS.get(layer.type, ())
    }
    return {
        f"model.{key}": FIXED_DEFAULTS[f"model.{key}"] if value is None else value
        for key, value in keys.items()
    }


def _set_in_layers(layers: list[dict[str, Any]], source: Graph, key: str, value: Any) -> None:
    """Set a key of the shorthand in every layer that has it."""
    if key == "output":
        if value != layers[-1]["type"]:
            layers[-1] = {name: layers[-1][name] for name in ("name", "inputs", "tied") if name in layers[-1]}
        layers[-1]["type"] = value
    elif any(key in keys for keys in OWN_KEYS.values()):
        for layer in layers:
            if key in OWN_KEYS.get(layer["type"], ()):
                layer[key] = value
    else:
        name = {"dropout": "rate", "locked_dropout": "locked"}.get(key, key)
        takers = [layer for layer in layers if name in source.layers[layer["name"]].keys]
        if not takers:
            raise InputError(
                f"model.{key}: no layer of train.init_from has that key; give model.layers instead"
            )
        for layer in takers:
            layer[name] = value


def inherited_weights(
    source: SavedModel, graph: Graph, vocabulary: Vocabulary, order: np.ndarray | None, origin: str
) -> Arrays:
    """`vocabulary` extends the source's. If it has new classes, its id i was id order[i] before that."""
    old, new = source.graph.output, graph.output
    assert isinstance(old, WordLogits) and isinstance(new, WordLogits)
    tensors, keeps_classes = dict(source.tensors), isinstance(new, ClassOutput) and order is None
    if isinstance(old, ClassOutput) and not keeps_classes:
        _fold_classes(tensors, old)
    if old.config.tied and not new.config.tied:
        tensors[new.names[0]] = tensors[old.names[0]]

    # A new word starts as <unk>, which the model took it for, and takes its share of <unk>'s probability.
    order = np.arange(len(vocabulary)) if order is None else order
    unk, is_new = source.vocabulary.unk, order >= len(source.vocabulary)
    tables = {layer.table for layer in (*source.graph.layers.values(), new) if layer.table in tensors}
    for name in (*filter(None, tables), old.names[1]):
        tensors[name] = tensors[name][np.where(is_new, unk, order)]
    if is_new.any():
        sharing = is_new | (order == unk)
        shares = vocabulary.counts[sharing] / vocabulary.counts[sharing].sum()
        tensors[old.names[1]][sharing] += np.log(shares)
    if isinstance(new, ClassOutput) and not keeps_classes:
        _factor_classes(tensors, new)
    elif isinstance(old, ClassOutput) and keeps_classes and is_new.any():
        # The new words are one more class, which starts as <unk> did within its own.
        weight, bias = (tensors[name] for name in old.class_names)
        within = source.tensors[old.names[1]][unk] - _class_totals(source.tensors, old)[0][old.class_of[unk]]
        tensors[old.class_names[0]] = np.vstack([weight, weight[old.class_of[unk]]])
        tensors[old.class_names[1]] = np.append(bias, bias[old.class_of[unk]] + within)

    _require_same_shapes(tensors, graph, origin)
    return tensors


def _class_totals(tensors: Arrays, output: ClassOutput) -> tuple[np.ndarray, np.ndarray]:
    """To first order in x, the log of each class's sum of e^logit is bias + x @ weight. Returns the two."""
    weight, bias = (tensors[name] for name in output.names)
    totals = np.logaddexp.reduceat(bias, output.starts[:-1])
    shares = np.exp(bias - totals[output.class_of])
    return totals, np.add.reduceat(shares[:, None] * weight, output.starts[:-1])


def _factor_classes(tensors: Arrays, output: ClassOutput) -> None:
    tensors[output.class_names[1]], tensors[output.class_names[0]] = _class_totals(tensors, output)


def _fold_classes(tensors: Arrays, output: ClassOutput) -> None:
    (weight, bias), (total_bias, total_weight) = output.names, _class_totals(tensors, output)
    class_weight, class_bias = (tensors.pop(name) for name in output.class_names)
    tensors[bias] = tensors[bias] + (class_bias - total_bias)[output.class_of]
    if not output.config.tied:
        tensors[weight] = tensors[weight] + (class_weight - total_weight)[output.class_of]


def _require_same_shapes(tensors: Arrays, graph: Graph, origin: str) -> None:
    for name in graph.tensors | tensors:
        there, here = (
            list(each[name].shape) if name in each else "absent" for each in (tensors, graph.tensors)
        )
        if there != here:
            raise InputError(
                f"train.init_from: {name} is {there} in {origin}, but {here} under this config's [model]: "
                "leave out the keys that change the layers' sizes"
            )
