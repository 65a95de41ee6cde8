"""Untrained LSTMs for timing, whose vocabulary is a text's commonest words, filled up with made-up ones."""

import itertools
import math
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from shapes import CASES, Case

from rnnlm.config import DataConfig
from rnnlm.config.schema import ModelSettings
from rnnlm.corpus.markers import EOS, UNK
from rnnlm.corpus.training_text import with_classes
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.model.file import SavedModel, build_graph
from rnnlm.model.graph import layer_configs
from rnnlm.model.parameters import initial_values

LSTM_CASES = "small", "medium", "large", "odd", "86k-words", "250k-words"  # with layers of one size
OUTPUTS = "softmax", "class", "mixture"  # a sampled output is a softmax once it is trained
MIXTURES = 3


def saved_models(names: list[str], outputs: list[str], lines: list[str]) -> Iterator[tuple[Case, Path]]:
    """Each case with each output. A file lasts until the last has been taken."""
    with tempfile.TemporaryDirectory() as directory:
        for name, output in itertools.product(names, outputs):
            case, path = CASES[name], Path(directory, f"{name}, {output}.safetensors")
            classes = math.isqrt(case.vocabulary)
            _model(case, output, classes, lines).save(path)
            # For its count of operations.
            changes = {"class": {"vocabulary": 2 * classes}, "mixture": {"mixtures": MIXTURES}}
            yield replace(case, **changes.get(output, {})), path


def _model(case: Case, output: str, classes: int, lines: list[str]) -> SavedModel:
    counted = Counter(word for line in lines for word in line.split() if word != UNK)
    counted.update(f"<filler{number}>" for number in range(case.vocabulary))
    counts = {EOS: len(lines), UNK: 1} | dict(counted.most_common(case.vocabulary - 2))
    vocabulary = Vocabulary([*counts], [*counts.values()])
    if output == "class":
        vocabulary, _ = with_classes(vocabulary, DataConfig(train="", valid=""), classes)
    sizes = {"embedding": case.embedding, "hidden": case.hidden, "classes": classes, "mixtures": MIXTURES}
    graph = build_graph(
        layer_configs(ModelSettings(**sizes, output=output, dropout=0, tied=False)), vocabulary
    )
    return SavedModel(graph, vocabulary, "stream", "skip", initial_values(graph.tensors, seed=0))
