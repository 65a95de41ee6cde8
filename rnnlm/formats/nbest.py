"""Reading n-best lists, and the costs and references that go with them."""

import math
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from rnnlm.corpus.text import Source, read_rows, source_name, strip_markers
from rnnlm.errors import InputError

_RANKED_ID = re.compile(r"(.+)-([0-9]{1,18})")
_IDS_NAMED = 5


@dataclass(frozen=True)
class NbestLists:
    """Hypotheses in rows: utterance after utterance, each in the first pass's order."""

    name: str
    utterances: list[str]
    starts: np.ndarray  # each utterance's first row
    sizes: np.ndarray  # and its number of rows
    ids: list[str]
    sentences: list[str]


def read_nbest(source: Source) -> NbestLists:
    """Kaldi's `utt-N words`, or Mikolov's `id words` with an utterance's id on each of its lines."""
    name = source_name(source)
    rows = [(line, fields[0], " ".join(strip_markers(fields[1:]))) for line, fields in read_rows(source)]
    if not rows:
        raise InputError(f"{name} is empty: it holds no hypothesis")
    ids = [id_ for _, id_, _ in rows]
    runs = 1 + sum(map(str.__ne__, ids, ids[1:]))
    unranked = runs == len(set(ids)) < len(ids) and not any(map(_RANKED_ID.fullmatch, ids))

    by_utterance: dict[str, dict[int, tuple[str, str]]] = {}
    for line, id_, sentence in rows:
        utterance, rank = id_, line
        if not unranked:
            if not (match := _RANKED_ID.fullmatch(id_)):
                raise InputError(
                    f"{name}, line {line}: expected an id like utt-1 and then words, not {id_!r}"
                )
            utterance, rank = match[1], int(match[2])
        hypotheses = by_utterance.setdefault(utterance, {})
        if rank in hypotheses:
            raise InputError(f"{name}, line {line}: {id_} comes twice; ids must be utt-1, utt-2 and so on")
        hypotheses[rank] = id_, sentence

    ordered = [ranked[rank] for ranked in by_utterance.values() for rank in sorted(ranked)]
    sizes = np.array([*map(len, by_utterance.values())])
    ids, sentences = map(list, zip(*ordered, strict=True))
    return NbestLists(name, [*by_utterance], sizes.cumsum() - sizes, sizes, ids, sentences)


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


def read_references(source: Source, lists: NbestLists) -> list[list[str]]:
    """Each utterance's words, from lines `utt words` in any order."""
    references = [strip_markers(words) for _, words in _matching_rows(source, lists.utterances, lists.name)]
    if not any(references):
        raise InputError(f"{source_name(source)} holds no word, so there is no error rate")
    return references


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
