"""A config as values by dotted key, such as `train.lrate`, and the checks on each."""

import difflib
from collections.abc import Iterable
from typing import Any

import msgspec

from rnnlm.config.schema import Config, DataConfig, LayerConfig, ModelSettings, ResolvedConfig, TrainSettings
from rnnlm.errors import InputError

Values = dict[str, Any]

_SECTIONS: dict[str, type[msgspec.Struct]] = {
    "data": DataConfig,
    "model": ModelSettings,
    "train": TrainSettings,
}
FIELDS = {field.name: field for field in msgspec.structs.fields(Config) if field.name not in _SECTIONS} | {
    f"{section}.{field.name}": field
    for section, settings in _SECTIONS.items()
    for field in msgspec.structs.fields(settings)
}
FIXED_DEFAULTS = {key: field.default for key, field in FIELDS.items() if not field.required}
# The keys that stand for a stack of layers.
SHORTHAND_KEYS = {key for key in FIELDS if key.startswith("model.")} - {"model.layers", "model.init_range"}
DATA_FILE_KEYS = ("data.train", "data.valid", "data.test", "data.vocab", "data.class_file")
PATH_KEYS = ("out", "data.dir", "train.init_from", *DATA_FILE_KEYS)


def config_values(config: Config | ResolvedConfig) -> Values:
    """The keys that are set."""
    return flatten(msgspec.to_builtins(config))


def same_value(first: Any, second: Any) -> bool:
    """Whether they are equal as a file would hold them: a tuple as a list, and 1.0 as 1."""
    first, second = (msgspec.json.decode(msgspec.json.encode(value)) for value in (first, second))
    return bool(first == second)


def flatten(tables: dict[str, Any]) -> Values:
    values = {}
    for name, value in tables.items():
        if isinstance(value, dict) and name not in FIELDS:
            values.update({f"{name}.{key}": inner for key, inner in value.items()})
        else:
            values[name] = value
    return values


def nest(values: Values) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (tables.setdefault(section, {}) if section else tables)[name] = value
    return tables


def check_value(key: str, value: Any, origin: str) -> None:
    if key in _SECTIONS:
        raise InputError(f"{origin}: {key} is a table of settings, [{key}], and takes no value")
    if key not in FIELDS:
        raise _unknown_key(origin, key, FIELDS)
    if key == "model.layers" and isinstance(value, list):
        for number, layer in enumerate(value):
            _check_layer(f"model.layers[{number}]", layer, origin)
    _check_type(key, value, FIELDS[key].type, origin)


def _check_layer(where: str, layer: Any, origin: str) -> None:
    types = {f"{where}.{field.name}": field.type for field in msgspec.structs.fields(LayerConfig)}
    for name, value in layer.items() if isinstance(layer, dict) else ():
        key = f"{where}.{name}"
        if key not in types:
            raise _unknown_key(origin, key, types)
        _check_type(key, value, types[key], origin)
    _check_type(where, layer, LayerConfig, origin)


def _check_type(key: str, value: Any, kind: Any, origin: str) -> None:
    try:
        # Not strict, so that 1e6 is a count.
        msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        described = msgspec.inspect.type_info(kind)
        reason = str(error).replace(" | null", "").replace("`", "")
        if isinstance(described, msgspec.inspect.LiteralType):
            reason = f"expected one of {', '.join(map(str, described.values))}"
        elif key == "device":
            reason = "expected auto, cpu, cuda or cuda:N"
        shown = "" if isinstance(value, dict) else f" = {value!r}"
        raise InputError(f"{origin}: {key}{shown}: {reason[0].lower()}{reason[1:]}") from error


def _unknown_key(origin: str, key: str, known: Iterable[str]) -> InputError:
    """Suggests the key with the nearest last part, so that a key in the wrong table is found too."""

    def likeness(candidate: str) -> float:
        last_parts = difflib.SequenceMatcher(
            None, key.lower().rpartition(".")[2], candidate.rpartition(".")[2]
        )
        return 2 * last_parts.ratio() + difflib.SequenceMatcher(None, key.lower(), candidate).ratio()

    nearest = max(known, key=likeness)
    return InputError(f"{origin}: unknown key {key}; did you mean {nearest}?")
