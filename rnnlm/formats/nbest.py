"""Reading n-best lists, and the costs and references that go with them."""

import logging
import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rnnlm.corpus.markers import ALL_MARKERS, BOS, EOS, Markers
from rnnlm.corpus.text import Source, read_rows, source_name
from rnnlm.errors import InputError

logger = logging.getLogger("rnnlm")

Form = Literal["kaldi", "mikolov"]

_RANKED_ID = re.compile(r"(.+)-([0-9]{1,18})")
_IDS_NAMED = 5
_FORMS = (
    "--nbest-format kaldi if an id is an utterance and a rank, or "
    "--nbest-format mikolov if the whole id is the utterance"
)


@dataclass(frozen=True)
class NbestLists:
    """Hypotheses in rows: utterance after utterance, each in the first pass's order."""

    name: str
    utterances: list[str]
    starts: np.ndarray  # each utterance's first row
    sizes: np.ndarray  # and its number of rows
    ids: list[str]
    words: list[list[str]]  # as they are spelled
    spoken: list[list[str]]

    @property
    def sentences(self) -> list[str]:
        return [*map(" ".join, self.words)]


def spoken_words(words: list[str], markers: Markers) -> list[str]:
    """The words that count for word errors: no sentence markers, and one spelling of <unk>."""
    words = markers.canonical(words)
    return [word for word in words if word not in (BOS, EOS)] if EOS in words or BOS in words else words


def read_nbest(source: Source, form: Form | None = None, markers: Markers = ALL_MARKERS) -> NbestLists:
    """Kaldi's `utt-N words`, or Mikolov's `id words` with an utterance's id on each of its lines."""
    name, rows = source_name(source), [*read_rows(source)]
    if not rows:
        raise InputError(f"{name} is empty: it holds no hypothesis")
    form = form or _plain_form([fields[0] for _, fields in rows], name)

    by_utterance: dict[str, dict[int, tuple[str, list[str]]]] = {}
    for line, (id_, *fields) in rows:
        utterance, rank = id_, line
        if form == "kaldi":
            if not (match := _RANKED_ID.fullmatch(id_)):
                raise InputError(
                    f"{name}, line {line}: expected an id like utt-1 and then words, not {id_!r}; "
                    f"give {_FORMS}"
                )
            utterance, rank = match[1], int(match[2])
        hypotheses = by_utterance.setdefault(utterance, {})
        if rank in hypotheses:
            raise InputError(f"{name}, line {line}: {id_} comes twice; mend that, or give {_FORMS}")
        hypotheses[rank] = id_, markers.strip(fields)

    ordered = [ranked[rank] for ranked in by_utterance.values() for rank in sorted(ranked)]
    sizes = np.array([*map(len, by_utterance.values())])
    ids, words = map(list, zip(*ordered, strict=True))
    spoken = [spoken_words(hypothesis, markers) for hypothesis in words]
    return NbestLists(name, [*by_utterance], sizes.cumsum() - sizes, sizes, ids, words, spoken)


def _plain_form(ids: list[str], name: str) -> Form:
    """The form that the ids leave no doubt about. If they fit neither, reading Kaldi's finds the fault."""
    counts, runs = Counter(ids), 1 + sum(map(str.__ne__, ids, ids[1:]))
    ranks = [match[2] for match in map(_RANKED_ID.fullmatch, counts) if match]
    # Ranks count up from 1 or 0 and are not padded, unlike the numbers that end many utterances' ids.
    like_ranks = all(rank == str(int(rank)) for rank in ranks) and not {"0", "1"}.isdisjoint(ranks)
    if runs == len(counts) < len(ids) and (min(counts.values()) > 1 or not like_ranks):
        return "mikolov"
    if len(ranks) == len(ids) and not like_ranks:
        raise InputError(f"{name}: ids such as {ids[0]!r} can be read in two ways; give {_FORMS}")
    return "kaldi"


def read_costs(source: Source, lists: NbestLists) -> np.ndarray:
    """Each hypothesis's cost, from lines `id cost` in any order."""
    costs = []
    for line, fields in _matching_rows(source, lists.ids, lists.name):
        try:
            (cost,) = map(float, fields)
        except ValueError:
            cost = math.nan
        if not math.isfinite(cost):
            raise InputError(
                f"{source_name(source)}, line {line}: expected one finite number such as 12.5 after the id, "
                f"not {' '.join(fields)[:40]!r}"
            )
        costs.append(cost)
    return np.array(costs)


class References:
    """Each utterance's words, from lines `utt words` in any order. There may be more than are asked for."""

    def __init__(self, source: Source, markers: Markers = ALL_MARKERS) -> None:
        self.name = source_name(source)
        self._words: dict[str, list[str]] = {}
        for line, (utterance, *fields) in read_rows(source):
            if utterance in self._words:
                raise InputError(f"{self.name}, line {line}: one line too many for {utterance}")
            self._words[utterance] = spoken_words(fields, markers)
        if not self._words:
            raise InputError(f"{self.name} is empty")

    def of(self, utterances: list[str], owner: str) -> list[list[str]]:
        if missing := [repr(utterance) for utterance in utterances if utterance not in self._words]:
            raise InputError(f"the ids of {self.name} do not match {owner}: it lacks {_some(missing)}")
        return [self._words[utterance] for utterance in utterances]

    def word_count(self, utterances: list[str]) -> int:
        """What the error rate divides by. It tells the user if some references are left out."""
        words = sum(len(self._words[utterance]) for utterance in utterances)
        if not words:
            raise InputError(f"{self.name} holds no word for these utterances, so there is no error rate")
        if (scored := len(set(utterances))) < len(self._words):
            logger.warning(
                f"warning: scoring {scored:,} of the {len(self._words):,} utterances in %s; "
                f"the other {len(self._words) - scored:,} have no hypothesis",
                self.name,
            )
        return words


def _matching_rows(source: Source, ids: list[str], owner: str) -> list[tuple[int, list[str]]]:
    """The line number and other fields of the row for each id. Repeats of an id are matched in order."""
    wanted = Counter(ids)
    found: dict[str, list[tuple[int, list[str]]]] = {id_: [] for id_ in wanted}
    strangers = []
    for line, (id_, *fields) in read_rows(source):
        if id_ not in wanted:
            strangers.append(f"{id_!r} (line {line})")
        elif len(found[id_]) == wanted[id_]:
            raise InputError(f"{source_name(source)}, line {line}: one line too many for {id_}")
        else:
            found[id_].append((line, fields))
    if not strangers and not any(found.values()):
        raise InputError(f"{source_name(source)} is empty")
    missing = [repr(id_) for id_, count in wanted.items() if len(found[id_]) < count]
    faults = [f"it lacks {_some(missing)}"] * bool(missing)
    faults += [f"only it has {_some(strangers)}"] * bool(strangers)
    if faults:
        raise InputError(f"the ids of {source_name(source)} do not match {owner}: {'; '.join(faults)}")
    queues = {id_: iter(rows) for id_, rows in found.items()}
    return [next(queues[id_]) for id_ in ids]


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _IDS_NAMED:,} more" if len(names) > _IDS_NAMED else ""
    return ", ".join(names[:_IDS_NAMED]) + more
