"""Counting the units of a text."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import msgspec

from rnnlm.config.schema import BlankLines, Unit
from rnnlm.corpus.cache import Fingerprint
from rnnlm.corpus.text import EOS, read_sentence_groups, source_name
from rnnlm.corpus.units import make_splitter
from rnnlm.errors import InputError
from rnnlm.files import write_atomically

MAX_DISTINCT_WORDS = 50_000_000


def count_units(
    files: Sequence[Path], unit: Unit, sentencepiece_model: bytes | None, blank_lines: BlankLines
) -> Counter[str]:
    """Each unit's occurrences, with one </s> a sentence."""
    texts = Fingerprint(files)
    path = texts.cache_path("counts", unit, sentencepiece_model, blank_lines)
    if path:
        with suppress(OSError, ValueError):
            return Counter(msgspec.msgpack.decode(path.read_bytes(), type=dict[str, int]))

    splitter = make_splitter(unit, sentencepiece_model)
    counted: Counter[str] = Counter()
    for file in files:
        for sentences in read_sentence_groups(file, blank_lines):
            counted.update(chain.from_iterable(map(splitter.split, sentences)))
            counted[EOS] += len(sentences)
            if len(counted) > MAX_DISTINCT_WORDS:
                raise InputError(
                    f"{source_name(file)}: over {MAX_DISTINCT_WORDS:,} different words; "
                    "put spaces between words, or use characters as the unit"
                )
    texts.require_unchanged()
    if path:
        write_atomically(path, msgspec.msgpack.encode(counted))
    return counted
