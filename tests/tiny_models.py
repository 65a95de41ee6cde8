"""Untrained models small enough for every test, and a slow, obvious way to score with them."""

import io

import numpy as np
from click.testing import CliRunner
from msgspec import convert
from networks import MODELS

import rnnlm
from rnnlm.backend import open_backend
from rnnlm.backend.plain import Backend
from rnnlm.cli import group
from rnnlm.config.schema import ModelSettings
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.evaluation.evaluator import Evaluator
from rnnlm.model.file import SavedModel, build_graph
from rnnlm.model.graph import layer_configs
from rnnlm.model.layer import Shape
from rnnlm.model.parameters import Weights, initial_values
from rnnlm.reader import Batch

WORDS = ["</s>", "<unk>", "the", "market", "fell", "rose", "a", "b", "c", "café", "$5"]

ARPA = """\\data\\
ngram 1=7
ngram 2=3

\\1-grams:
-99\t<s>\t-0.3
-0.7\t</s>
-2.0\t<unk>
-0.5\tthe\t-0.2
-0.9\tmarket\t-0.1
-1.1\tfell
-1.2\tzebra

\\2-grams:
-0.1\t<s> the
-0.2\tthe market
-0.3\tmarket fell

\\end\\
"""


def tiny_model(kind="lstm", mode="sentence", words=WORDS, blank_lines="skip", **vocabulary_keys):
    starts = [0, 1, 4, len(words)]
    vocabulary = Vocabulary(words, np.arange(len(words), 0, -1), class_starts=starts, **vocabulary_keys)
    graph = build_graph(
        layer_configs(convert(MODELS.get(kind) if isinstance(kind, str) else kind, ModelSettings)), vocabulary
    )
    return SavedModel(
        graph, vocabulary, mode, blank_lines, initial_values(graph.starting_tensors(0.6), seed=1)
    )


def tiny_speller(unit, kind="lstm", mode="sentence"):
    """A model of characters, pieces or bytes."""
    if unit == "char":
        return tiny_model(kind, mode, ["</s>", "<unk>", "<space>", *"abcefhklmrt"], unit=unit)
    if unit == "byte":
        bytes_ = Vocabulary.of_bytes()
        return tiny_model(kind, mode, bytes_.words, unit=unit, spellings=bytes_.spellings, fixed_ids=True)
    import sentencepiece

    stored = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the market fell", "a b c the market"] * 9),
        model_writer=stored,
        vocab_size=18,
        hard_vocab_limit=False,
        bos_id=-1,
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=stored.getvalue())
    words = [*map(pieces.id_to_piece, range(len(pieces)))]
    return tiny_model(kind, mode, words, unit=unit, sentencepiece_model=stored.getvalue())


def on_cpu(*models, weights=None):
    backend = open_backend("cpu", "float32")
    return rnnlm.Model(*models, backend) if len(models) == 1 else rnnlm.Ensemble(models, backend, weights)


def save_tiny_model(directory, *settings, **keys):
    path = directory / "best.safetensors"
    tiny_model(*settings, **keys).save(path)
    return path


def reference_logprobs(saved, *sentences):
    """ln P of each token of the sentences as one stream, from one window in float64."""
    vocabulary = saved.vocabulary
    targets = [number for text in sentences for number in (*vocabulary.encode(text.split()), vocabulary.eos)]
    weights = Weights(Backend("float64"), saved.graph.tensors)
    weights.upload(saved.tensors)
    ones = np.ones(len(targets), int)
    batch = Batch(*np.array([np.roll(targets, 1), targets, ones, ones])[:, :, None])
    return Evaluator(saved.graph, weights, Shape(len(targets), 1)).logprobs(batch)[:, 0]


def slots_in_use(model):
    """Beyond the three that a pool always holds."""
    return sum(len(pool._normalisers) - len(pool._free) - 3 for pool in model._pools)


def run(*arguments, stdin=None):
    """Run a command in this process. A failure that users would see as a message is raised."""
    words = [*map(str, arguments)]
    if words[0] in ("eval", "score", "rescore", "lattice", "sample"):
        words += ["--device", "cpu"]
    return CliRunner().invoke(group, words, input=stdin, catch_exceptions=False)
