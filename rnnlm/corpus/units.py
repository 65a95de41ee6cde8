"""What a model predicts: words, characters or SentencePiece pieces."""

import io
from collections.abc import Sequence
from pathlib import Path

from rnnlm.config.schema import Unit
from rnnlm.corpus.text import read_sentence_groups, unreadable
from rnnlm.errors import InputError, import_extra

SPACE = "<space>"
DEFAULT_PIECES = 8000

_MAX_TRAINING_SPANS = 500_000
_SPAN_WORDS = 100


class Words:
    """Splits a sentence's words into units, and joins units into text."""

    def split(self, words: list[str]) -> list[str]:
        return words

    def join(self, units: list[str]) -> str:
        return " ".join(units)


class Characters(Words):
    def split(self, words: list[str]) -> list[str]:
        return [SPACE if character == " " else character for character in " ".join(words)]

    def join(self, units: list[str]) -> str:
        return "".join(" " if unit == SPACE else unit for unit in units)


class Pieces(Words):
    def __init__(self, model: bytes) -> None:
        self._processor = import_extra("sentencepiece", "sentencepiece").SentencePieceProcessor()
        self._processor.LoadFromSerializedProto(model)

    def split(self, words: list[str]) -> list[str]:
        return self._processor.encode(" ".join(words), out_type=str)

    def join(self, units: list[str]) -> str:
        return self._processor.decode_pieces(units) if units else ""

    def inventory(self) -> list[str]:
        """The pieces that text can be split into."""
        model = self._processor
        ordinary = (i for i in range(len(model)) if not (model.is_control(i) or model.is_unknown(i)))
        return [model.id_to_piece(i) for i in ordinary]


def make_splitter(unit: Unit, sentencepiece_model: bytes | None) -> Words:
    if unit == "sentencepiece":
        return Pieces(sentencepiece_model or b"")
    return Characters() if unit == "char" else Words()


def read_sentencepiece(path: Path) -> bytes:
    try:
        model = path.read_bytes()
        Pieces(model)
    except OSError as error:
        raise unreadable(path, error) from error
    except RuntimeError as error:
        raise InputError(f"{path} is not a SentencePiece .model file") from error
    return model


def train_sentencepiece(files: Sequence[Path], size: int | None) -> bytes:
    """Train a unigram model of at most `size` pieces, </s> and <unk> included."""
    trainer = import_extra("sentencepiece", "sentencepiece").SentencePieceTrainer
    spans = _sample_spans(files)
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


def _sample_spans(files: Sequence[Path]) -> list[str]:
    """An even sample of bounded size. Long lines are cut up, since SentencePiece would skip them."""
    spans = (
        " ".join(words[start : start + _SPAN_WORDS])
        for file in files
        for sentences in read_sentence_groups(file)
        for words in sentences
        for start in range(0, len(words), _SPAN_WORDS)
    )
    sample: list[str] = []
    stride = 1
    for number, span in enumerate(spans):
        if number % stride == 0:
            sample.append(span)
            if len(sample) > _MAX_TRAINING_SPANS:
                sample, stride = sample[::2], stride * 2
    return sample
