"""From a TOML file or a recipe, and --set, to a resolved Config, and back."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, get_args

import msgspec
import tomli_w

from rnnlm.config.schema import Config, DataConfig, ElmanCellName, LayerConfig, ModelConfig, TrainConfig
from rnnlm.errors import InputError

RECIPES = Path(__file__).parent.parent / "recipes"
RUN_CONFIG, CHECKPOINT = "config.toml", "checkpoint.safetensors"

# By optimiser and kind of cell: train.lrate, train.clip, train.weight_decay.
OPTIMIZER_DEFAULTS = {
    ("adamw", "gated"): (0.003, 0.5, 0.1),
    ("adamw", "elman"): (0.003, 0.5, 0.1),
    ("sgd", "gated"): (20.0, 0.25, 0.0),
    ("sgd", "elman"): (2.0, 0.25, 0.0),
}
_OPTIMIZER_KEYS = ("train.lrate", "train.clip", "train.weight_decay")

_SECTIONS: dict[str, type[msgspec.Struct]] = {"data": DataConfig, "model": ModelConfig, "train": TrainConfig}
_FIELDS = {
    **{field.name: field for field in msgspec.structs.fields(Config) if field.name not in _SECTIONS},
    **{
        f"{section}.{field.name}": field
        for section, settings in _SECTIONS.items()
        for field in msgspec.structs.fields(settings)
    },
}
_SHORTHAND_KEYS = {key for key in _FIELDS if key.startswith("model.")} - {"model.layers", "model.init_range"}
_ANCHORED_PATHS = ("out", "data.dir", "train.init_from")
_DATA_FILES = ("data.train", "data.valid", "data.test", "data.vocab", "data.class_file")
# In a run's config.toml, the list of keys whose values are defaults.
_DEFAULTED = "defaults.keys"

# Settings by dotted key.
Values = dict[str, Any]


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.toml"))


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Load a config file, a recipe or a run directory's config, with `KEY=VALUE` overrides."""
    path, base = _locate(source)
    values = _read(path)
    values.pop(_DEFAULTED, None)
    origins = dict.fromkeys(values, str(source))
    for override in overrides:
        origins[_apply_override(values, override)] = "--set"
    values = {"out": f"runs/{_escape(path.stem)}", "data.dir": ".", **values}

    def origin(key: str) -> str:
        return origins.get(key, str(source))

    for key, value in values.items():
        _check_value(key, value, origin(key))
    for key, field in _FIELDS.items():
        if field.required and key not in values:
            raise InputError(f"{source}: {key} is missing")
    if "model.layers" in values and (clashing := sorted(_SHORTHAND_KEYS & values.keys())):
        raise InputError(
            f"{origin(clashing[0])}: {clashing[0]} cannot be used with model.layers; set it in a layer"
        )
    for key in values.keys() & {*_ANCHORED_PATHS, *_DATA_FILES}:
        values[key] = _expand(values[key], f"{origin(key)}: {key}")
        if key in _ANCHORED_PATHS:
            values[key] = os.path.realpath(Path("." if origin(key) == "--set" else base, values[key]))
    if "train.init_from" in values and not any(key.startswith("model.") for key in values):
        values["model.layers"] = _inherited_layers(values)
    return msgspec.convert(_nest(_defaults(values) | values), Config, strict=False)


def config_values(config: Config) -> Values:
    return _flatten(msgspec.to_builtins(config))


def is_run_config(path: Path) -> bool:
    """Whether `path` is a config that a run wrote."""
    return bool(_read_run_config(path))


def config_to_toml(config: Config) -> str:
    """The whole config, as the config.toml of its run directory."""
    values = config_values(config)
    defaults = _defaults(values)
    if config.model.layers is not None:
        values = {key: value for key, value in values.items() if key not in _SHORTHAND_KEYS}
    values[_DEFAULTED] = [
        key for key in values if key in defaults and _as_toml(values[key]) == _as_toml(defaults[key])
    ]
    for key in values.keys() & {*_ANCHORED_PATHS, *_DATA_FILES}:
        values[key] = _escape(values[key])
    values["out"] = "."
    return tomli_w.dumps(_nest({key: value for key, value in values.items() if value is not None}))


def _locate(source: str | Path) -> tuple[Path, Path]:
    """The file to read, and the directory that its paths are relative to."""
    path = Path(source).expanduser()
    if not path.is_file() and str(source) in recipe_names():
        return RECIPES / f"{source}.toml", Path()
    if path.is_dir():
        path /= RUN_CONFIG
    if not path.exists():
        raise InputError(f"{path} is neither a config file nor a recipe ({', '.join(recipe_names())})")
    # A pipe sits in no directory.
    return path, path.parent if path.is_file() else Path()


def _read(path: Path) -> Values:
    try:
        return _flatten(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: this is not UTF-8 text; save the file as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from error


def _flatten(tables: dict[str, Any]) -> Values:
    values = {}
    for name, value in tables.items():
        if isinstance(value, dict) and name not in _FIELDS:
            values.update({f"{name}.{key}": inner for key, inner in value.items()})
        else:
            values[name] = value
    return values


def _nest(values: Values) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (tables.setdefault(section, {}) if section else tables)[name] = value
    return tables


def _apply_override(values: Values, override: str) -> str:
    """Returns the key that was set."""
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not key:
        raise InputError(f"--set {override}: expected KEY=VALUE, such as train.lrate=10")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    # `out=2024` names a directory.
    values[key] = (
        text if key in (*_ANCHORED_PATHS, *_DATA_FILES) and not isinstance(value, str | list) else value
    )
    return key


def _check_value(key: str, value: Any, origin: str) -> None:
    if key in _SECTIONS:
        raise InputError(f"{origin}: {key} is a table of settings, [{key}], and takes no value")
    if key not in _FIELDS:
        raise _unknown_key(origin, key, _FIELDS)
    if key == "model.layers" and isinstance(value, list):
        for number, layer in enumerate(value):
            _check_layer(f"model.layers[{number}]", layer, origin)
    _check_type(key, value, _FIELDS[key].type, origin)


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


def _expand(path: Any, where: str) -> Any:
    """Expand ~ and ${VARIABLE} in a path or a list of them. $${ stands for ${."""

    def variable(match: re.Match[str]) -> str:
        if match[1] is None:
            return "${"
        if match[1] not in os.environ:
            raise InputError(f"{where}: the environment variable {match[1]} is not set")
        return os.environ[match[1]]

    if isinstance(path, list) and path:
        return [_expand(item, where) for item in path]
    expanded = path and os.path.expanduser(re.sub(r"\$\$\{|\$\{([^}]*)\}", variable, path))  # noqa: PTH111
    if not expanded or "\0" in expanded:
        raise InputError(f"{where} must name a file or directory, not {path!r}")
    return expanded


def _escape(path: Any) -> Any:
    if isinstance(path, list | tuple):
        return [_escape(item) for item in path]
    return path and path.replace("${", "$${")


def _defaults(values: Values) -> Values:
    """The defaults of the run that `values` describe: those that it started with, or else today's."""
    today = {key: field.default for key, field in _FIELDS.items() if not field.required and key != "data.dir"}
    path = Path(values["out"], RUN_CONFIG)
    recorded = _read_run_config(path)
    started_with = {key: recorded.get(key) for key in recorded.get(_DEFAULTED, ()) if key in today}
    kind = _optimizer_and_cell(today | started_with | values)
    # A rate that was chosen for another optimiser is no default of this run.
    if kind != _optimizer_and_cell(today | recorded):
        started_with = {key: value for key, value in started_with.items() if key not in _OPTIMIZER_KEYS}
    return today | dict(zip(_OPTIMIZER_KEYS, OPTIMIZER_DEFAULTS[kind], strict=True)) | started_with


def _inherited_layers(values: Values) -> Any:
    """The graph of train.init_from. A run that has started no longer needs that file."""
    from rnnlm.model.file import SavedModel

    out = Path(values["out"])
    recorded = _read_run_config(out / RUN_CONFIG)
    if "model.layers" in recorded and "train.init_from" in recorded and (out / CHECKPOINT).exists():
        return recorded["model.layers"]
    return msgspec.to_builtins(SavedModel.read(Path(values["train.init_from"])).graph.configs)


def _read_run_config(path: Path) -> Values:
    """Empty unless `path` is a run's config. Whether the directory may be used is the trainer's question."""
    try:
        recorded = _read(path)
        defaulted = msgspec.convert(recorded.get(_DEFAULTED), list[str])
        for key in _FIELDS.keys() & {*recorded, *defaulted}:
            _check_type(key, recorded.get(key), _FIELDS[key].type, str(path))
    except (InputError, msgspec.ValidationError):
        return {}
    return recorded


def _optimizer_and_cell(values: Values) -> tuple[str, str]:
    layers = values["model.layers"]
    cells = [layer["type"] for layer in layers] if layers else [values["model.cell"]]
    return values["train.optimizer"], "elman" if any(
        cell in get_args(ElmanCellName) for cell in cells
    ) else "gated"


def _as_toml(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
