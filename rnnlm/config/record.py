"""The settings of a run as its config.toml and its checkpoint keep them."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import tomli_w

from rnnlm.config.keys import FIELDS, FIXED_DEFAULTS, PATH_KEYS, SHORTHAND_KEYS, Values, nest, same_value
from rnnlm.config.parse import DEFAULTED, DIGESTS, escape_path, read_toml
from rnnlm.config.schema import ResolvedConfig
from rnnlm.errors import InputError

# By config key, or by the name of a file of the run: the SHA-256 of each of its files.
Digests = dict[str, list[str]]

# Former names, with today's. A stored key that has neither is passed over.
RENAMED_KEYS: dict[str, str] = {}
_OUTPUT_KEYS = {"model.classes": "class", "model.samples": "sampled"}
_MAIN_KEYS = {
    f"model.{key}" for key in ("embedding", "hidden", "dropout", "output", "classes", "samples")
} | {f"train.{key}" for key in ("epochs", "batch_size", "bptt", "lrate", "weight_decay")}


@dataclass(frozen=True)
class Record:
    """`defaulted` has the keys that the user did not set. The run keeps their values when it continues."""

    values: Values
    defaulted: frozenset[str]
    digests: Digests

    @classmethod
    def from_stored(cls, stored: Values, defaulted: list[str], digests: Digests) -> "Record":
        """Keys are plain data here, so that no change to them makes an older run unreadable."""
        named = {RENAMED_KEYS.get(key, key): value for key, value in stored.items()}
        values = FIXED_DEFAULTS | {key: value for key, value in named.items() if key in FIELDS}
        absent = values.keys() - named.keys()
        return cls(values, frozenset(RENAMED_KEYS.get(key, key) for key in defaulted) | absent, digests)

    @classmethod
    def read(cls, path: Path) -> "Record | None":
        """None unless `path` is a config that a run wrote."""
        try:
            stored = read_toml(path)
            defaulted = msgspec.convert(stored.get(DEFAULTED), list[str])
        except (InputError, msgspec.ValidationError):
            return None
        digests = {key.removeprefix(DIGESTS): stored[key] for key in stored if key.startswith(DIGESTS)}
        return cls.from_stored(stored, defaulted, digests)

    def to_toml(self) -> str:
        unused = SHORTHAND_KEYS if self.values["model.layers"] is not None else ()
        values = {key: value for key, value in self.values.items() if key not in unused}
        values[DEFAULTED] = [key for key in values if key in self.defaulted]
        values |= {key: escape_path(values[key]) for key in PATH_KEYS} | {"out": "."}
        tables = nest({key: value for key, value in values.items() if value is not None})
        return tomli_w.dumps(tables | {DIGESTS.rstrip("."): self.digests})

    def config(self) -> ResolvedConfig:
        return msgspec.convert(nest(self.values), ResolvedConfig, strict=False)

    def defaults(self) -> Values:
        return {key: value for key, value in self.values.items() if key in self.defaulted}

    def chosen_settings(self) -> str:
        """As for --set: the main keys that were not set, and any whose default is not the fixed one."""
        unused = {"model.layers", *(SHORTHAND_KEYS if self.values["model.layers"] else ())}
        unused |= {key for key, output in _OUTPUT_KEYS.items() if output != self.values["model.output"]}
        return " ".join(
            f"{key}={msgspec.json.encode(value).decode()}"
            for key, value in self.defaults().items()
            if key not in unused and (key in _MAIN_KEYS or not same_value(value, FIXED_DEFAULTS[key]))
        )

    def holds(self, key: str, value: object) -> bool:
        return same_value(self.values[key], value)
