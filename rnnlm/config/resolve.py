"""Giving every key a value: the user's, or else the one that the run started with, or else a default."""

import msgspec

from rnnlm.config.defaults import TextSize, choose_defaults
from rnnlm.config.keys import (
    DATA_FILE_KEYS,
    FIELDS,
    FIXED_DEFAULTS,
    SHORTHAND_KEYS,
    Values,
    config_values,
    same_value,
)
from rnnlm.config.record import Digests, Record
from rnnlm.config.schema import Config
from rnnlm.errors import InputError

# These may change when a run continues. Its files are compared by content, so they may move.
FREE_KEYS = frozenset(
    ["device", "precision", "threads", "out", "data.dir", *DATA_FILE_KEYS]
    + [f"train.{key}" for key in ("epochs", "patience", "init_from", "keep_epochs", "workers")]
    + [f"train.{key}" for key in ("log_words", "checkpoint_seconds", "max_seconds")]
)


def resolve_new_run(config: Config, text: TextSize, digests: Digests, inherited: Values) -> Record:
    """`inherited` has the [model] keys of train.init_from."""
    given = _given(config)
    values = _completed(inherited | given, text)
    return Record(values, frozenset(values.keys() - given.keys()), digests)


def resolve_continued_run(config: Config, text: TextSize, before: Record) -> Record:
    """Refuses settings that differ from those that the run started with."""
    given, started_with = _given(config), before.defaults()
    if before.values["model.layers"] is not None:
        started_with |= {key: before.values[key] for key in SHORTHAND_KEYS}  # config.toml leaves them out
    if not before.holds("train.epochs", given.get("train.epochs", before.values["train.epochs"])):
        started_with["train.patience"] = None  # whoever asks for more epochs is to get them
    values = _completed(started_with | given, text)
    for key, value in values.items():
        if key not in FREE_KEYS and not before.holds(key, value):
            change = "" if key == "model.layers" else f" from {_shown(before.values[key])} to {_shown(value)}"
            raise cannot_continue(config.out, f"{key} has changed{change}")
    if values["train.schedule"] == "linear" and not before.holds("train.epochs", values["train.epochs"]):
        laid_out = f"its linear schedule was laid out for train.epochs = {before.values['train.epochs']}"
        raise cannot_continue(config.out, laid_out)
    unchanged = {key for key in started_with if before.holds(key, values[key])}
    return Record(values, frozenset(values.keys() - given.keys() | unchanged), before.digests)


def cannot_continue(out: str, reason: str) -> InputError:
    return InputError(f"cannot continue the run in {out}: {reason}. Undo that, or set out to a new directory")


def _given(config: Config) -> Values:
    """Outside [model] and [train], a Config cannot tell a default from a key that was set to it."""
    return {
        key: value
        for key, value in config_values(config).items()
        if key.startswith(("model.", "train."))
        or key not in FIXED_DEFAULTS
        or not same_value(value, FIXED_DEFAULTS[key])
    }


def _completed(settled: Values, text: TextSize) -> Values:
    values = FIXED_DEFAULTS | choose_defaults(settled, text) | settled
    if text.unit == "byte":
        values["data.mode"] = "stream"
    return {key: values[key] for key in FIELDS}


def _shown(value: object) -> str:
    return "unset" if value is None else msgspec.json.encode(value).decode()
