"""From a TOML file or a recipe, and --set, to a Config. Nothing else is read."""

import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from rnnlm.config.keys import (
    DATA_FILE_KEYS,
    FIELDS,
    PATH_KEYS,
    SHORTHAND_KEYS,
    Values,
    check_value,
    flatten,
    nest,
)
from rnnlm.config.schema import Config
from rnnlm.errors import InputError
from rnnlm.files import RUN_CONFIG

RECIPES = Path(__file__).parent.parent / "recipes"
# A run's config.toml also says which of its values are defaults, and what its files held.
DEFAULTED, DIGESTS = "defaults.keys", "digests."


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.toml"))


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Load a config file, a recipe or a run directory's config, with `KEY=VALUE` overrides."""
    path, base = _locate(source)
    values = {
        key: value for key, value in read_toml(path).items() if not key.startswith((DEFAULTED, DIGESTS))
    }
    values = {"out": f"runs/{escape_path(path.stem)}", "data.dir": ".", **values}
    origins = dict.fromkeys(values, str(source))
    for override in overrides:
        origins[_apply_override(values, override)] = "--set"
    _check(values, origins, str(source))
    for key in values.keys() & PATH_KEYS:
        values[key] = _expand(values[key], f"{origins[key]}: {key}")
        if key not in DATA_FILE_KEYS:
            values[key] = os.path.realpath(Path("." if origins[key] == "--set" else base, values[key]))
    return msgspec.convert(nest(values), Config, strict=False)


def checked_config(config: Config) -> Config:
    """Check a Config that was built in Python, as a file would be. None stands for a key that is not set."""
    given = flatten(msgspec.to_builtins(config, enc_hook=_as_builtin))
    values = {key: value for key, value in given.items() if value is not None}
    _check(values, dict.fromkeys(values, "Config"), "Config")
    for key in values.keys() & set(PATH_KEYS) - set(DATA_FILE_KEYS):
        values[key] = os.path.realpath(Path(values[key]).expanduser())
    return msgspec.convert(nest(values), Config, strict=False)


def _as_builtin(value: Any) -> Any:
    """For NumPy's numbers, and paths."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _check(values: Values, origins: dict[str, str], source: str) -> None:
    for key, value in values.items():
        check_value(key, value, origins[key])
    for key, field in FIELDS.items():
        if field.required and key not in values:
            raise InputError(f"{source}: {key} is missing")
    if "model.layers" in values and (key := min(SHORTHAND_KEYS & values.keys(), default="")):
        raise InputError(f"{origins[key]}: {key} cannot be used with model.layers; set it in a layer")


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


def read_toml(path: Path) -> Values:
    try:
        return flatten(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: this is not UTF-8 text; save the file as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from error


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
    values[key] = text if key in PATH_KEYS and not isinstance(value, str | list) else value
    return key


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


def escape_path(path: Any) -> Any:
    if isinstance(path, list | tuple):
        return [escape_path(item) for item in path]
    return path and path.replace("${", "$${")
