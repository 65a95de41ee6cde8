"""What a run is made from: its vocabulary, graph, starting weights and texts."""

import logging
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from rnnlm.config.data_files import data_path, training_files
from rnnlm.config.schema import Config
from rnnlm.corpus.cache import Fingerprint
from rnnlm.corpus.tokens import TokenFile, tokenize
from rnnlm.corpus.vocab import Vocabulary, build_vocabulary
from rnnlm.errors import InputError
from rnnlm.model.file import SavedModel, build_graph
from rnnlm.model.graph import Graph, class_count, layer_configs
from rnnlm.model.parameters import initial_values
from rnnlm.reader import Batch, Reader
from rnnlm.training.checkpoint import Arrays, Checkpoint, Digests
from rnnlm.training.progress import Progress

logger = logging.getLogger("rnnlm")


@dataclass(frozen=True)
class Blueprint:
    """The model to train. `inherited` has the weights of train.init_from."""

    vocabulary: Vocabulary
    graph: Graph
    inherited: Arrays | None = None

    def starting_weights(self, config: Config) -> Arrays:
        # From the unigram model, a deep stack's gradient is too faint for SGD, which stalls there for epochs.
        unigram = config.train.optimizer != "sgd"
        tensors = self.graph.starting_tensors(config.model.init_range, unigram)
        return self.inherited or initial_values(tensors, config.seed)


def plan_model(config: Config, checkpoint: Checkpoint | None = None) -> Blueprint:
    if checkpoint:
        vocabulary = checkpoint.vocabulary
    elif config.train.init_from:
        return _inherit(config, Path(config.train.init_from))
    else:
        vocabulary = build_vocabulary(config.data, training_files(config), class_count(config.model))
    return Blueprint(vocabulary, build_graph(layer_configs(config.model), vocabulary))


def _inherit(config: Config, path: Path) -> Blueprint:
    source, data = SavedModel.read(path), config.data
    if class_count(config.model) and source.vocabulary.class_starts is None:
        raise InputError(f"train.init_from: {path} has no word classes, so the output cannot be 'class'")
    if data.vocab or data.vocab_size or data.class_file or data.min_count > 1:
        logger.warning("warning: the vocabulary is that of train.init_from, whatever [data] says of it")
    graph = build_graph(layer_configs(config.model), source.vocabulary)
    for name in graph.tensors | source.graph.tensors:
        there, here = (
            list(tensors[name].shape) if name in tensors else "absent"
            for tensors in (source.graph.tensors, graph.tensors)
        )
        if there != here:
            raise InputError(
                f"train.init_from: {name} is {there} in {path}, but {here} under this config's [model]: "
                "make them match, or give no [model] keys"
            )
    return Blueprint(source.vocabulary, graph, source.tensors)


class Texts:
    """The run's texts as tokens. `files` and `digests` cover each file that the result depends on."""

    def __init__(self, config: Config, vocabulary: Vocabulary) -> None:
        self._config, self._vocabulary = config, vocabulary
        data = config.data
        self.files = {"data.train": training_files(config)} | {
            f"data.{key}": [data_path(config, name)] if (name := getattr(data, key)) else []
            for key in ("valid", "vocab", "class_file")
        }
        self.train = self._read("Training", self.files["data.train"])
        self.valid = self._read("Validation", self.files["data.valid"])
        # Read now, so that a fault in it shows before training does its work.
        self.test = self._read("Test", [data_path(config, data.test)]) if data.test else None
        listings = Fingerprint(self.files["data.vocab"] + self.files["data.class_file"])
        known = listings.digests | self.train.digests | self.valid.digests
        self.digests: Digests = {
            key: [known.get(str(path), "") for path in paths] for key, paths in self.files.items()
        }

    def training_batches(self, progress: Progress) -> Generator[Batch, None, None]:
        """Pass after pass, each with a fresh reader. Starts from `progress`, and keeps its place there."""
        train = self._config.train
        while True:
            seed = self._config.seed, progress.pass_number
            reader = Reader(
                self.train,
                self._vocabulary,
                mode=self._config.data.mode,
                sequences=train.batch_size,
                window=train.bptt,
                shuffle_seed=seed if train.shuffle else None,
                training_seed=seed,
                reset_rate=train.reset_rate,
            )
            with closing(reader.batches(progress.pass_batches)) as batches:
                for batch in batches:
                    progress.pass_batches += 1
                    yield batch
            progress.pass_number, progress.pass_batches = progress.pass_number + 1, 0

    def _read(self, role: str, files: list[Path]) -> TokenFile:
        text = tokenize(files, self._vocabulary, self._config.data.blank_lines)
        logger.info(
            f"{role} text: {text.sentences:,} sentences, {text.tokens:,} tokens, "
            f"{text.oovs:,} OOVs ({text.oovs / max(text.tokens - text.sentences, 1):.2%})"
        )
        return text
