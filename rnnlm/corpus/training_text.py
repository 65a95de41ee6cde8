"""From a config's [data] to a run's vocabulary and texts."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from rnnlm.config.data_files import training_entries
from rnnlm.config.schema import DataConfig
from rnnlm.corpus.cache import Fingerprint
from rnnlm.corpus.classes import with_classes
from rnnlm.corpus.counting import CountedText, TextFormat, count_text
from rnnlm.corpus.markers import BOS, EOS, UNK
from rnnlm.corpus.mixture import Mixture
from rnnlm.corpus.tokens import TokenFile, tokenize
from rnnlm.corpus.units import SPACE, WORD_START, read_sentencepiece, train_sentencepiece
from rnnlm.corpus.vocab import MAX_VOCABULARY, OOV, Vocabulary
from rnnlm.corpus.vocab_files import (
    are_characters,
    canonical_words,
    read_vocabulary_file,
    vocabulary_of_pieces,
    vocabulary_of_table,
)
from rnnlm.errors import InputError

__all__ = ["TrainingCorpus", "TrainingText", "open_held_out", "require_known_words", "with_classes"]

TrainingText = TokenFile | Mixture

MOST_UNKNOWN = 0.75
# Each reading of a text takes a place in a pass's list of blocks.
MAX_WEIGHT = 10_000

logger = logging.getLogger("rnnlm")


class TrainingCorpus:
    """The files of data.train. They are read once, for the vocabulary and the tokens alike."""

    def __init__(self, data: DataConfig, entries: Sequence[Sequence[Path]]) -> None:
        """`entries` has the files of each entry of data.train."""
        _check_keys(data, len(entries))
        self.files = [file for entry in entries for file in entry]
        self._data = data
        self._listed = Path(data.dir, data.vocab) if data.vocab else None
        weighted = data.weights is not None and set(data.weights) != {1}
        self._entries = entries if weighted else [self.files]
        self._weights: Sequence[float] = data.weights if weighted and data.weights else [1]
        self._counted: tuple[TextFormat, list[CountedText]] | None = None

    @classmethod
    def of(cls, data: DataConfig, out: str | Path, digests: Sequence[str] | None = None) -> "TrainingCorpus":
        """A run that continues gives the `digests` of its files, so that no glob leaves one out."""
        entries = training_entries(data, out)
        if digests is not None and sum(map(len, entries)) < len(digests):
            everything = training_entries(data, out, leave_out=False)
            found = Fingerprint([file for entry in everything for file in entry]).digests
            entries = [
                [file for file in matches if file in entry or found.get(str(file)) in digests]
                for matches, entry in zip(everything, entries, strict=True)
            ]
        return cls(data, entries)

    def vocabulary(self) -> Vocabulary:
        """The vocabulary that [data] asks for, without classes."""
        data = self._data
        if data.unit == "byte":
            return self._with_counts(Vocabulary.of_bytes())
        if data.unit == "sentencepiece":
            given = self._listed and read_sentencepiece(self._listed)
            model = given or train_sentencepiece(self.files, data.vocab_size, data.ids)
            return self._fixed(vocabulary_of_pieces(model))
        listing = read_vocabulary_file(self._listed) if self._listed else None
        if listing and listing.fixed_ids:
            return self._fixed(vocabulary_of_table(listing.words, data.unit))

        counts = self._unit_counts(TextFormat(data.unit, blank_lines=data.blank_lines, ids=data.ids))
        candidates = canonical_words(listing.words, data.unit) if listing else sorted(counts)
        candidates = list(dict.fromkeys([*candidates, EOS, UNK]))
        ordinary = self._choose([word for word in candidates if word not in (BOS, EOS, UNK)], counts, taken=2)
        if not ordinary and data.min_count > 1:
            raise InputError(
                f"no word occurs {data.min_count} times: lower the minimum count (data.min_count)"
            )
        kept = {*ordinary, EOS, UNK}
        words = [word for word in candidates if word in kept]
        if not listing:
            counts[UNK] += sum(count for word, count in counts.items() if word not in kept)
            words.sort(key=counts.__getitem__, reverse=True)
        return self._require_fit(self._with_counts(Vocabulary(words, unit=data.unit)))

    def extend(self, inherited: Vocabulary) -> Vocabulary:
        """A trained model's vocabulary with this text's counts, and its new words after the old ones.

        Where there are classes, the new words are one more.
        """
        vocabulary = inherited.replace()
        if vocabulary.fixed_ids or vocabulary.unit == "sentencepiece":
            return self._with_counts(vocabulary)
        counts = self._unit_counts(vocabulary.text_format(self._data.blank_lines, self._data.ids))
        if self._listed:
            candidates = list(
                dict.fromkeys(canonical_words(read_vocabulary_file(self._listed).words, vocabulary.unit))
            )
        else:
            candidates = sorted(sorted(counts), key=counts.__getitem__, reverse=True)
        ids = vocabulary.lookup(candidates)
        unknown = [
            word for word, number in zip(candidates, ids, strict=True) if number == OOV and word != BOS
        ]
        words = [*vocabulary.words, *self._choose(unknown, counts, taken=len(vocabulary))]
        starts = (
            None if vocabulary.class_starts is None else np.union1d(vocabulary.class_starts, [len(words)])
        )
        return self._with_counts(vocabulary.replace(words=words, counts=None, class_starts=starts))

    def open(self, vocabulary: Vocabulary) -> TrainingText:
        """The text of a pass, for a Reader."""
        # Format 1 had no data.ids, so its runs read ids as words.
        ids = self._data.ids if vocabulary.version > 1 else False
        form = vocabulary.as_in_training().text_format(self._data.blank_lines, ids)
        texts = [TokenFile(text, vocabulary) for text in self._count(form)]
        return texts[0] if self._weights == [1] else Mixture(texts, self._weights)

    def _count(self, form: TextFormat) -> list[CountedText]:
        if self._counted is None or self._counted[0] != form:
            self._counted = form, [count_text(files, form) for files in self._entries]
        return self._counted[1]

    def _unit_counts(self, form: TextFormat) -> Counter[str]:
        """How often a pass holds each unit."""
        counts: Counter[str] = Counter()
        for text, weight in zip(self._count(form), self._weights, strict=True):
            for unit, count in zip(text.summary.units, text.summary.counts, strict=True):
                counts[unit] = counts.get(unit, 0) + count * weight  # type: ignore[assignment]
        return counts

    def _choose(self, candidates: list[str], counts: Mapping[str, float], taken: int) -> list[str]:
        """The candidates that data.min_count and data.vocab_size let in, beside `taken` other entries."""
        data = self._data
        # A listed word that the training text lacks is there on purpose.
        words = (
            [word for word in candidates if counts[word] >= data.min_count]
            if data.min_count > 1
            else candidates
        )
        if data.vocab_size is not None:
            commonest = set(
                sorted(words, key=counts.__getitem__, reverse=True)[: max(0, data.vocab_size - taken)]
            )
            words = [word for word in words if word in commonest]
        _require_within_limit(taken + len(words))
        return words

    def _with_counts(self, vocabulary: Vocabulary) -> Vocabulary:
        """For a vocabulary that nothing has used yet."""
        vocabulary.text_counts = self.open(vocabulary).counts
        return vocabulary

    def _fixed(self, vocabulary: Vocabulary) -> Vocabulary:
        _require_within_limit(len(vocabulary))
        if self._data.min_count > 1 or (self._listed and self._data.vocab_size):
            logger.warning(
                "warning: data.min_count and data.vocab_size cut nothing from a table of token ids"
            )
        if vocabulary.appended:
            added = " and ".join(vocabulary.words[-vocabulary.appended :])
            logger.warning(f"warning: {self._listed} lacks {added}, which the model has after its last id")
        return self._require_fit(self._with_counts(vocabulary))

    def _require_fit(self, vocabulary: Vocabulary) -> Vocabulary:
        """Refuse a given vocabulary that cannot be meant for this text."""
        if self._listed is None:
            return vocabulary
        counts = vocabulary.text_counts
        if counts[vocabulary.unk] + counts[vocabulary.eos] == counts.sum():
            raise InputError(
                f"no word of {self.files[0]} is in the vocabulary {self._listed}. "
                + _likely_causes(vocabulary)
            )
        form = vocabulary.text_format(self._data.blank_lines, self._data.ids)
        if (
            vocabulary.unit == "char"
            and vocabulary.lookup([SPACE]) == [OOV]
            and self._unit_counts(form)[SPACE]
        ):
            raise InputError(
                f"the vocabulary {self._listed} has no entry for the space between words, "
                f"which {self.files[0]} has: add {SPACE}"
            )
        return vocabulary


def open_held_out(data: DataConfig, name: str, vocabulary: Vocabulary) -> TokenFile:
    """A run's validation or test text."""
    ids = data.ids if vocabulary.version > 1 else False
    return tokenize([Path(data.dir, name)], vocabulary.as_in_training(), data.blank_lines, ids=ids)


def require_known_words(valid: TokenFile, vocabulary: Vocabulary, data: DataConfig) -> None:
    """Refuse a run whose low perplexity would only say that <unk> is easy to predict."""
    separators = [number for number in vocabulary.lookup([EOS, SPACE, WORD_START]) if number != OOV]
    units = valid.tokens - int(valid.counts[list(set(separators))].sum())
    if valid.oovs and valid.oovs >= MOST_UNKNOWN * units:
        kind = {"char": "characters", "sentencepiece": "pieces"}.get(vocabulary.unit, "words")
        raise InputError(
            f"{valid.oovs / units:.0%} of the {kind} of {Path(data.dir, data.valid)} are unknown, "
            f"so its perplexity would mean nothing. {_likely_causes(vocabulary)}"
        )


def _likely_causes(vocabulary: Vocabulary) -> str:
    unit = 'text without spaces needs "char" or "sentencepiece"'
    if vocabulary.unit != "word":
        unit = f'it is "{vocabulary.unit}"'
    elif any(word.startswith(WORD_START) for word in vocabulary.words):
        unit = 'the vocabulary lists pieces, which need "sentencepiece" and the .model file'
    elif are_characters(vocabulary.words):
        unit = 'the vocabulary lists characters, which need "char"'
    return (
        f"Check data.unit ({unit}), that the texts and the vocabulary have the same letter case, "
        "and the vocabulary itself (data.vocab, data.vocab_size, data.min_count)"
    )


def _require_within_limit(size: int) -> None:
    if size > MAX_VOCABULARY:
        raise InputError(
            f"a vocabulary of {size:,} words is over the limit of {MAX_VOCABULARY:,}: "
            "set data.vocab_size or data.min_count"
        )


def _check_keys(data: DataConfig, entries: int) -> None:
    if data.weights is not None and len(data.weights) != entries:
        raise InputError(
            f"data.weights needs a number for each entry of data.train: "
            f"it has {len(data.weights)} for {entries}"
        )
    if max(data.weights or [1]) > MAX_WEIGHT:
        raise InputError(f"data.weights says how many times a pass reads each text: at most {MAX_WEIGHT:,}")
    if data.unit == "byte" and (data.vocab or data.vocab_size or data.min_count > 1 or data.ids):
        raise InputError(
            'data.unit = "byte" reads files as they are and knows all 256 bytes, '
            "so it takes no data.vocab, data.vocab_size, data.min_count or data.ids"
        )
