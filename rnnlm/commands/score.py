"""rnnlm score"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import rnnlm
from rnnlm.commands.options import (
    arpa_options,
    device_options,
    model_option,
    print_lines,
    require,
    unk_penalty_option,
)

_SCALES = {"plain": 1.0, "kaldi": -1.0, "log10": 1 / math.log(10)}


@click.command("score")
@click.argument("text", required=False)
@model_option()
@click.option("--ids", "has_ids", is_flag=True, help="Each line's first field is an id, to be printed first.")
@click.option(
    "--format",
    "style",
    type=click.Choice([*_SCALES, "json"]),
    default="plain",
    show_default=True,
    help="plain is ln P; kaldi is ids and -ln P; json has each word's score.",
)
@unk_penalty_option
@arpa_options
@device_options
def command(
    text: str | None,
    model_path: Path,
    has_ids: bool,
    style: str,
    unk_penalty: float,
    arpa_path: Path | None,
    arpa_weight: float,
    **device: Any,
) -> None:
    """Score each line of a text.

    Prints one score for every line of TEXT, or of standard input, in order and as the lines arrive.
    """
    from rnnlm.corpus.text import read_line_groups

    require("arpa_path", "arpa_weight")
    model = rnnlm.load(model_path, **device)
    arpa = rnnlm.ArpaModel(arpa_path) if arpa_path else None
    ids: list[str | None] = []

    def groups() -> Iterator[list[str]]:
        for lines in read_line_groups(text):
            ids[:] = [None] * len(lines)
            if has_ids or style == "kaldi":
                ids[:], lines = map(list, zip(*map(_split_id, lines), strict=True))
            yield lines

    for scores in model.score_groups(groups(), unk_penalty=unk_penalty, arpa=arpa, arpa_weight=arpa_weight):
        print_lines(_format(score, name, style) for score, name in zip(scores, ids, strict=True))


def _split_id(line: str) -> tuple[str, str]:
    name, sentence, *_ = *line.split(maxsplit=1), "", ""
    return name, sentence


def _format(score: "rnnlm.Score", name: str | None, style: str) -> str:
    if style == "json":
        fields = {"logprob": score.logprob, "units": score.units, "logprobs": score.logprobs.tolist()}
        return json.dumps(fields if name is None else {"id": name, **fields}, ensure_ascii=False)
    number = f"{score.logprob * _SCALES[style]:.6f}"
    return number if name is None else f"{name}\t{number}"
