"""What a model predicts: words, characters, SentencePiece pieces or bytes."""

import io
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, pairwise
from pathlib import Path

from rnnlm.config.schema import Unit
from rnnlm.corpus.markers import ALL_MARKERS, EOS, UNK
from rnnlm.corpus.text import read_sentence_parts, unreadable
from rnnlm.errors import InputError, import_extra

SPACE = "<space>"
# What SentencePiece puts before a word.
WORD_START = "\u2581"
DEFAULT_PIECES = 8000
BYTE_NAMES = [chr(byte) if 32 < byte < 127 else f"<0x{byte:02X}>" for byte in range(256)]

_BYTE_VALUES = {name: byte for byte, name in enumerate(BYTE_NAMES)}
_MAX_TRAINING_SPANS = 500_000
_SPAN_WORDS = 100
# SentencePiece skips a line of over 65,536 bytes.
_SPAN_CHARACTERS = 2**14


class Words:
    """Splits a sentence's words into units, and joins units into text."""

    def split(self, words: list[str]) -> list[str]:
        return words

    def split_all(self, sentences: list[list[str]]) -> list[list[str]]:
        return sentences

    def split_by_word(self, words: list[str]) -> list[list[str]]:
        return [[word] for word in words]

    def between(self, word: str, next_word: str) -> list[str]:
        """The units that separate two words."""
        return []

    def join(self, units: list[str]) -> str:
        return " ".join(units)


class Subwords(Words):
    """Splits every word but those in `whole`, each of which is one unit."""

    def __init__(self, whole: frozenset[str]) -> None:
        self._whole = whole

    def split_text(self, text: str) -> list[str]:
        raise NotImplementedError

    def split(self, words: list[str]) -> list[str]:
        if self._whole.isdisjoint(words):
            return self.split_text(" ".join(words))
        units: list[str] = []
        previous = None
        for is_whole, group in groupby(words, self._whole.__contains__):
            for run in [[word] for word in group] if is_whole else [list(group)]:
                units += self.between(previous, run[0]) if previous else []
                units += run if is_whole else self.split_text(" ".join(run))
                previous = run[-1]
        return units

    def split_all(self, sentences: list[list[str]]) -> list[list[str]]:
        return list(map(self.split, sentences))

    def split_by_word(self, words: list[str]) -> list[list[str]]:
        gaps = [[], *(self.between(*pair) for pair in pairwise(words))]
        return [gap + self.split([word]) for gap, word in zip(gaps, words, strict=False)]


class Characters(Subwords):
    def split_text(self, text: str) -> list[str]:
        return [SPACE if character == " " else character for character in text]

    def between(self, word: str, next_word: str) -> list[str]:
        # No sentence starts or ends with a space.
        return [] if EOS in self._whole and EOS in (word, next_word) else [SPACE]

    def join(self, units: list[str]) -> str:
        return "".join(" " if unit == SPACE else f" {EOS} " if unit == EOS else unit for unit in units)


class Bytes(Subwords):
    def split_text(self, text: str) -> list[str]:
        return [BYTE_NAMES[byte] for byte in text.encode("utf-8", "surrogateescape")]

    def between(self, word: str, next_word: str) -> list[str]:
        return self.split_text(" ")

    def join(self, units: list[str]) -> str:
        return bytes(map(_BYTE_VALUES.__getitem__, units)).decode("utf-8", "replace")


class Pieces(Subwords):
    def __init__(self, model: bytes, whole: frozenset[str] = frozenset((EOS, UNK))) -> None:
        super().__init__(whole)
        self.processor = import_extra("sentencepiece", "sentencepiece").SentencePieceProcessor()
        self.processor.LoadFromSerializedProto(model)

    def split_text(self, text: str) -> list[str]:
        return self.processor.encode(text, out_type=str)

    def split_by_word(self, words: list[str]) -> list[list[str]]:
        by_word, pieces = super().split_by_word(words), self.split(words)
        if list(chain.from_iterable(by_word)) == pieces:
            return by_word
        # This model splits a word differently in a sentence. A piece goes with the word that it starts in.
        by_word, word = [[] for _ in words], 0
        for position, piece in enumerate(pieces):
            word += position > 0 and (piece.startswith(WORD_START) or piece in self._whole)
            by_word[min(word, len(words) - 1)].append(piece)
            word += piece[1:].count(WORD_START)
        return by_word

    def join(self, units: list[str]) -> str:
        runs = groupby(units, self._whole.__contains__)
        texts = (
            " ".join(run) if is_whole else self.processor.decode_pieces(list(run)) for is_whole, run in runs
        )
        return " ".join(filter(None, texts))

    def inventory(self) -> list[str]:
        """The pieces that text can be split into."""
        model = self.processor
        ordinary = (i for i in range(len(model)) if not (model.is_control(i) or model.is_unknown(i)))
        return [model.id_to_piece(i) for i in ordinary]


def make_splitter(unit: Unit, sentencepiece_model: bytes | None, spells_markers: bool = False) -> Words:
    whole = frozenset(() if spells_markers else (EOS, UNK))
    if unit == "sentencepiece":
        return Pieces(sentencepiece_model or b"", whole)
    if unit == "byte":
        return Bytes(frozenset())
    return Characters(whole) if unit == "char" else Words()


def read_sentencepiece(path: Path) -> bytes:
    try:
        model = path.read_bytes()
        Pieces(model)
    except OSError as error:
        raise unreadable(path, error) from error
    except RuntimeError as error:
        raise InputError(
            f"{path} is not a SentencePiece .model file, which is needed to split text into pieces. "
            'A list of pieces serves for text that is already split, with data.unit = "word"'
        ) from error
    return model


def train_sentencepiece(files: Sequence[Path], size: int | None, ids: bool | None = False) -> bytes:
    """Train a unigram model of at most `size` pieces, </s> and <unk> included."""
    trainer = import_extra("sentencepiece", "sentencepiece").SentencePieceTrainer
    spans = _sample_spans(files, ids)
    size = size or DEFAULT_PIECES
    needed = len(set().union(" ", *spans)) + 2
    if size < needed:
        raise InputError(f"{size} pieces are too few: the characters of the text alone need {needed}")
    model = io.BytesIO()
    try:
        trainer.train(
            sentence_iterator=iter(spans),
            model_writer=model,
            vocab_size=size,
            hard_vocab_limit=False,
            bos_id=-1,
            # Nothing is folded or dropped, so that figures compare with those of other units.
            character_coverage=1.0,
            normalization_rule_name="identity",
            max_sentence_length=2**16,
            # The result depends on the number of threads.
            num_threads=1,
            minloglevel=2,
        )
    except RuntimeError as error:
        raise InputError(f"cannot train {size} pieces on {files[0]}: {error}") from error
    return model.getvalue()


def _sample_spans(files: Sequence[Path], ids: bool | None) -> list[str]:
    """An even sample of bounded size."""
    sample: list[str] = []
    stride = 1
    for number, span in enumerate(chain.from_iterable(_spans(file, ids) for file in files)):
        if number % stride == 0:
            sample.append(span)
            if len(sample) > _MAX_TRAINING_SPANS:
                sample, stride = sample[::2], stride * 2
    return sample


def _spans(file: Path, ids: bool | None) -> Iterator[str]:
    """The text without its markers, and with long lines cut up."""
    for sentences, _ in read_sentence_parts(file, "skip", ALL_MARKERS, ids):
        for words in sentences:
            if UNK in words or EOS in words:
                words = [word for word in words if word not in (EOS, UNK)]
            for first in range(0, len(words), _SPAN_WORDS):
                span = " ".join(words[first : first + _SPAN_WORDS])
                for start in range(0, len(span), _SPAN_CHARACTERS):
                    yield span[start : start + _SPAN_CHARACTERS]
