"""Small corpora for the tests of text and vocabularies."""

import io

import sentencepiece

from rnnlm.config.schema import DataConfig
from rnnlm.corpus.tokens import ID_SHIFT, tokenize
from rnnlm.corpus.training_text import TrainingCorpus

SENTENCES = "the cat sat on the mat\nthe dog sat on the cat\na cat met a dog\n"


def data_in(directory, train=SENTENCES, **keys):
    """A [data] section. Bytes, and strings that hold a line end, are saved as files."""

    def saved(name, value):
        if isinstance(value, str) and "\n" in value:
            value = value.encode()
        if not isinstance(value, bytes):
            return value
        (directory / name).write_bytes(value)
        return name

    if isinstance(train, list):
        train = tuple(saved(f"train{number}", text) for number, text in enumerate(train))
    keys = {"valid": "valid"} | keys | {"train": train}
    return DataConfig(dir=str(directory), **{key: saved(key, value) for key, value in keys.items()})


def corpus_in(directory, train=SENTENCES, **keys):
    return TrainingCorpus.of(data_in(directory, train, **keys), directory / "run")


def tokens_in(directory, text, vocabulary, **options):
    (directory / "scored").write_bytes(text.encode())
    return tokenize([directory / "scored"], vocabulary, **options)


def units_of(text, vocabulary):
    return [vocabulary.names[code >> ID_SHIFT] for code in text.read(0, text.tokens)]


def sentencepiece_model(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES.splitlines()),
        model_writer=model,
        vocab_size=24,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()
