"""From a config to what it trains: the datasets, the vocabulary, a value for every key, and the graph."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from rnnlm.config.data_files import data_path
from rnnlm.config.defaults import TextSize
from rnnlm.config.keys import config_values
from rnnlm.config.record import Digests, Record
from rnnlm.config.resolve import cannot_continue, resolve_continued_run, resolve_new_run
from rnnlm.config.schema import Config, ResolvedConfig
from rnnlm.corpus.tokens import TokenFile
from rnnlm.corpus.training_text import (
    TrainingCorpus,
    TrainingText,
    open_held_out,
    require_known_words,
    with_classes,
)
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.files import BEST_MODEL
from rnnlm.model.file import SavedModel, build_graph
from rnnlm.model.graph import Graph, class_count, layer_configs
from rnnlm.model.parameters import initial_values
from rnnlm.training.adaptation import inherited_keys, inherited_weights
from rnnlm.training.checkpoint import Arrays, Checkpoint

logger = logging.getLogger("rnnlm")


@dataclass(frozen=True)
class Datasets:
    """`files` and `digests` cover, by key, each file that the trained model depends on."""

    train: TrainingText
    valid: TokenFile
    test: TokenFile | None
    files: dict[str, list[Path]]
    digests: Digests

    @classmethod
    def open(cls, config: Config, corpus: TrainingCorpus, vocabulary: Vocabulary) -> "Datasets":
        data = config.data
        train, valid = corpus.open(vocabulary), open_held_out(data, data.valid, vocabulary)
        # Read now, so that a fault in it shows before training does its work.
        test = open_held_out(data, data.test, vocabulary) if data.test else None
        files = {"data.train": corpus.files} | {
            f"data.{key}": [data_path(config, name)] if (name := getattr(data, key)) else []
            for key in ("valid", "vocab", "class_file")
        }
        known = train.digests | valid.digests
        digests = {
            key: [known.get(str(path)) or _digest(path) for path in paths] for key, paths in files.items()
        }
        return cls(train, valid, test, files, digests)

    def size(self, vocabulary: Vocabulary) -> TextSize:
        return TextSize(self.train.tokens, self.valid.tokens, len(vocabulary), vocabulary.unit)


@dataclass
class Plan:
    record: Record
    config: ResolvedConfig
    vocabulary: Vocabulary
    graph: Graph
    datasets: Datasets
    inherited: Arrays | None = None  # the weights of train.init_from

    def take_starting_weights(self) -> Arrays:
        # From the unigram model, a deep stack's gradient is too faint for SGD, which stalls there for epochs.
        tensors = self.graph.starting_tensors(
            self.config.model.init_range, self.config.train.optimizer != "sgd"
        )
        inherited, self.inherited = self.inherited, None
        return inherited or initial_values(tensors, self.config.seed)


def plan_new_run(config: Config) -> Plan:
    given, corpus = config_values(config), TrainingCorpus.of(config.data, Path(config.out))
    origin = given.get("train.init_from")
    source = SavedModel.read(Path(origin)) if origin else None
    vocabulary = corpus.extend(source.vocabulary) if source else corpus.vocabulary()
    inherited = inherited_keys(source.graph, given) if source else {}

    # Classes reorder the ids, so they come before the held-out texts, on which no [model] key depends.
    size = TextSize(corpus.open(vocabulary).tokens, 0, len(vocabulary), vocabulary.unit)
    model = resolve_new_run(config, size, {}, inherited).config().model
    classes, order = class_count(layer_configs(model)), None
    if classes is None and config.data.class_file:
        logger.warning("warning: data.class_file is not used, because the model has no class output")
    keeps_classes = source and not config.data.class_file and classes == class_count(source.graph.configs)
    if classes is not None and not keeps_classes:
        vocabulary, order = with_classes(vocabulary, config.data, classes)

    datasets = Datasets.open(config, corpus, vocabulary)
    require_known_words(datasets.valid, vocabulary, config.data)
    digests = datasets.digests | ({"train.init_from": [_digest(Path(origin))]} if origin else {})
    record = resolve_new_run(config, datasets.size(vocabulary), digests, inherited)
    resolved = record.config()
    graph = build_graph(layer_configs(resolved.model), vocabulary)
    weights = inherited_weights(source, graph, vocabulary, order, str(origin)) if source else None
    return Plan(record, resolved, vocabulary, graph, datasets, weights)


def plan_continued_run(config: Config, checkpoint: Checkpoint) -> Plan:
    """Refuses a config or files that are not those that the run started with."""
    before, vocabulary = checkpoint.record, checkpoint.vocabulary
    corpus = TrainingCorpus.of(config.data, Path(config.out), before.digests.get("data.train"))
    datasets = Datasets.open(config, corpus, vocabulary)
    record = resolve_continued_run(config, datasets.size(vocabulary), before)
    resolved = record.config()
    begun = len(checkpoint.progress.history) + (checkpoint.progress.tokens > 0)
    if resolved.train.epochs < begun:
        raise cannot_continue(
            config.out, f"train.epochs is {resolved.train.epochs}, and it has reached epoch {begun}"
        )
    _require_same_files(resolved, before, datasets)
    if before.values["train.init_from"] and not np.array_equal(vocabulary.text_counts, datasets.train.counts):
        vocabulary = vocabulary.with_counts(datasets.train.counts)  # format 1 kept the source model's
    return Plan(
        record, resolved, vocabulary, build_graph(layer_configs(resolved.model), vocabulary), datasets
    )


def _require_same_files(config: ResolvedConfig, before: Record, datasets: Datasets) -> None:
    for key, paths in datasets.files.items():
        # A config.toml of format 1 has no digests.
        former = before.digests.get(key, datasets.digests[key])
        if len(paths) != len(former):
            raise cannot_continue(
                config.out, f"the number of files in {key} was {len(former)}, and is now {len(paths)}"
            )
        for path, digest, former_digest in zip(paths, datasets.digests[key], former, strict=True):
            if digest != former_digest:
                raise cannot_continue(
                    config.out, f"{path} ({key}) differs from the file that it started with"
                )
    # The run no longer needs that model, which may have moved, been trained on or been deleted.
    origin, former_origin = config.train.init_from, before.values["train.init_from"]
    if origin and origin != former_origin:
        digest = _digest(Path(origin))
        if not former_origin or (digest and [digest] != before.digests.get("train.init_from", [digest])):
            shown = msgspec.json.encode(former_origin).decode() if former_origin else "unset"
            raise cannot_continue(config.out, f"train.init_from has changed from {shown} to another model")


def _digest(path: Path) -> str:
    """Of a file, or of a run's best model. Empty if there is none."""
    path = path / BEST_MODEL if path.is_dir() else path
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
