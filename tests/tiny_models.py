"""Untrained models small enough for every test, and a slow, obvious way to score with them."""

import numpy as np
from click.testing import CliRunner
from msgspec import convert
from networks import MODELS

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


def run(*arguments, stdin=None):
    """Run a command in this process. A failure that users would see as a message is raised."""
    words = [*map(str, arguments)]
    if words[0] in ("eval", "score", "rescore", "sample"):
        words += ["--device", "cpu"]
    return CliRunner().invoke(group, words, input=stdin, catch_exceptions=False)
