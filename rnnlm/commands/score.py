"""rnnlm score"""

import itertools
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
    mode_option,
    models_option,
    print_lines,
    require,
    unk_penalty_option,
    was_given,
)

_SCALES = {"plain": 1.0, "kaldi": -1.0, "log10": 1 / math.log(10)}


@click.command("score")
@click.argument("text", required=False)
@models_option()
@click.option("--ids", "has_ids", is_flag=True, help="Each line's first field is an id, to be printed first.")
@click.option(
    "--format",
    "style",
    type=click.Choice([*_SCALES, "json", "table"]),
    default="plain",
    show_default=True,
    help="plain is ln P; kaldi is ids and -ln P; json has each unit's score; table each word's surprisal.",
)
@mode_option("each line")
@unk_penalty_option
@arpa_options
@device_options
def command(
    text: str | None,
    model_paths: tuple[Path, ...],
    model_weights: tuple[float, ...] | None,
    has_ids: bool,
    style: str,
    mode: Any,
    unk_penalty: float,
    arpa_path: Path | None,
    arpa_weight: float,
    **device: Any,
) -> None:
    """Score each line of a text.

    Prints one score for every line of TEXT, or of standard input, in order and as the lines arrive.
    """
    from rnnlm.corpus.text import read_byte_lines, read_line_groups

    require("arpa_path", "arpa_weight")
    if style == "table" and was_given("unk_penalty") and unk_penalty:
        raise click.UsageError("--format table takes no --unk-penalty: its column `oov` marks unknown words")
    model = rnnlm.load(model_paths, weights=model_weights, **device)
    arpa = rnnlm.ArpaModel(arpa_path) if arpa_path else None
    has_ids = has_ids or style == "kaldi"
    rows: list[tuple[str | None, str]] = []  # the id and the sentence of each line that is being scored

    def groups() -> Iterator[list[str]]:
        for lines in (read_byte_lines if model.vocabulary.unit == "byte" else read_line_groups)(text):
            rows[:] = [_split_id(line) if has_ids else (None, line) for line in lines]
            yield [sentence for _, sentence in rows]

    if style == "table":
        print_lines(["\t".join(["line", *["id"] * has_ids, "position", "word", "surprisal", "oov"])])
        numbers = itertools.count(1)
        for sentences in model.surprisal_groups(groups(), mode=mode, arpa=arpa, arpa_weight=arpa_weight):
            tables = zip(sentences, rows, numbers, strict=False)
            print_lines(row for words, (name, _), line in tables for row in _table_rows(line, name, words))
        return
    for scores in model.score_groups(
        groups(), mode=mode, unk_penalty=unk_penalty, arpa=arpa, arpa_weight=arpa_weight
    ):
        if style == "json":
            print_lines(_as_json(model, score, *row) for score, row in zip(scores, rows, strict=True))
        else:
            totals = (f"{score.logprob * _SCALES[style]:.6f}" for score in scores)
            pairs = zip(totals, rows, strict=True)
            print_lines(total if name is None else f"{name}\t{total}" for total, (name, _) in pairs)


def _split_id(line: str) -> tuple[str, str]:
    name, sentence, *_ = *line.split(maxsplit=1), "", ""
    return name, sentence


def _as_json(model: "rnnlm.Ensemble", score: "rnnlm.Score", name: str | None, sentence: str) -> str:
    vocabulary = model.vocabulary
    fields = {
        "logprob": score.logprob,
        "units": [*vocabulary.units(vocabulary.split(sentence), echo=True), score.units[-1]],
        "logprobs": score.logprobs.tolist(),
        "oov": model.unknown(score.units),
    }
    return json.dumps(fields if name is None else {"id": name, **fields}, ensure_ascii=False)


def _table_rows(line: int, name: str | None, words: "list[rnnlm.Surprisal]") -> Iterator[str]:
    start = f"{line}" if name is None else f"{line}\t{_cell(name)}"
    for position, word in enumerate(words, 1):
        yield f"{start}\t{position}\t{_cell(word.word)}\t{word.surprisal:.6f}\t{word.oov:d}"


def _cell(text: str) -> str:
    """R and pandas would take a bare quotation mark for the start of a cell that runs over many rows."""
    return '"{}"'.format(text.replace('"', '""')) if '"' in text else text
