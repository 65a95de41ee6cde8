"""The file of weights that `--tune` saves and `--weights` reads: TOML, with a table named for the command."""

import tomllib
from pathlib import Path

import msgspec
import tomli_w

from rnnlm.corpus.text import read_lines
from rnnlm.errors import InputError


class RescoreWeights(msgspec.Struct, forbid_unknown_fields=True):
    costs: list[float]  # for each --cost, in order
    lm_weight: float
    word_penalty: float


class LatticeWeights(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    acoustic_scale: float
    lm_weight: float
    word_penalty: float


_TABLES = {RescoreWeights: "rescore", LatticeWeights: "lattice"}


def format_weights(weights: RescoreWeights | LatticeWeights) -> bytes:
    return tomli_w.dumps({_TABLES[type(weights)]: msgspec.to_builtins(weights)}).encode()


def read_weights[SomeWeights: (RescoreWeights, LatticeWeights)](
    path: Path, kind: type[SomeWeights]
) -> SomeWeights:
    table = _TABLES[kind]
    try:
        tables = tomllib.loads("\n".join(read_lines(path)))
        if table not in tables:
            # The same names weigh different sums in the two commands.
            raise InputError(
                f"{path} has no table [{table}]: make it with `rnnlm {table} --tune --save-weights`"
            )
        return msgspec.convert(tables[table], kind)
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise InputError(f"{path} is not a file of weights from --save-weights: {error}") from error
