"""Setting a run up, new or continued: from a config to the datasets, the model and its weights."""

import hashlib
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

from rnnlm.backend import open_backend
from rnnlm.backend.plain import Backend
from rnnlm.config.data_files import data_path, require_data
from rnnlm.config.defaults import TextSize
from rnnlm.config.keys import FIXED_DEFAULTS, config_values
from rnnlm.config.parse import checked_config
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
from rnnlm.errors import InputError
from rnnlm.evaluation.validation import Validator, score_test_text
from rnnlm.files import BEST_MODEL, CHECKPOINT
from rnnlm.model.adaptation import inherited_keys, inherited_weights
from rnnlm.model.file import SavedModel, build_graph
from rnnlm.model.graph import Graph, class_count, layer_configs
from rnnlm.model.layer import Shape
from rnnlm.model.parameters import Weights, initial_values
from rnnlm.resources import memory_limit_bytes
from rnnlm.training.checkpoint import Arrays, Checkpoint
from rnnlm.training.checkpointer import Checkpointer
from rnnlm.training.log import per_word_figures
from rnnlm.training.optimizers import build_rule
from rnnlm.training.run_directory import RunDirectory
from rnnlm.training.schedule import Progress, is_finished, may_average
from rnnlm.training.signals import StopRequests
from rnnlm.training.state import TrainingState
from rnnlm.training.workers import Workers, join_workers

_FLOAT_BYTES = 4

logger = logging.getLogger("rnnlm")


@contextmanager
def open_run(config: Config, profile: bool) -> Iterator["Run"]:
    """Holds the run directory, the workers and the signals for as long as the block lasts."""
    config = checked_config(config)
    given = FIXED_DEFAULTS | config_values(config)
    with StopRequests(given["train.max_seconds"]) as stop:
        # A rank that left by itself would look to the launcher like one that failed.
        stop.deferring = given["train.workers"] > 1
        with join_workers(given["train.workers"]) as workers:
            require_data(config)
            directory = RunDirectory(Path(config.out))
            with directory.claimed() if workers.leads else nullcontext():
                # The others read nothing until the leader holds the directory.
                workers.gather(None)
                yield Run(config, profile, directory, workers, stop)
                # The others stay until the leader has scored the test text.
                workers.gather(None)


class Run:
    """All that the trainer works with."""

    def __init__(
        self, config: Config, profile: bool, directory: RunDirectory, workers: Workers, stop: StopRequests
    ) -> None:
        self.workers, self._directory = workers, directory
        checkpoint = directory.read_checkpoint()
        self._device = workers.claim_device(config.device)
        self.backend = open_backend(self._device, config.precision, config.threads, profile)
        sharing = f"; {workers.size} workers" if workers.size > 1 else ""
        logger.info(f"Device: {self.backend.description}; precision: {self.backend.precisions}{sharing}")

        plan = plan_continued_run(config, checkpoint) if checkpoint else plan_new_run(config)
        _log_plan(plan)
        self.config, self.vocabulary, self.datasets = plan.config, plan.vocabulary, plan.datasets
        settings, graph = self.config.train, plan.graph
        self.progress = checkpoint.progress if checkpoint else Progress()
        self.epoch_tokens = settings.epoch_words or self.datasets.train.tokens
        if checkpoint and not checkpoint.arrays and not is_finished(settings, self.progress.history):
            raise directory.no_checkpoint()
        starts = workers.gather((self.datasets.digests, self.progress))
        if any(start != starts[0] for start in starts):
            raise InputError(f"the workers do not all see the same data files and the same {directory.path}")

        shape = workers.shape(settings)
        _require_memory(plan, shape, self.backend)
        self.state = TrainingState(
            graph,
            Weights(self.backend, graph.tensors),
            shape,
            build_rule(settings),
            clip=settings.clip,
            seed=config.seed,
            averaging=may_average(settings),
            epoch_tokens=self.epoch_tokens,
        )
        self.validator = Validator(graph, self.vocabulary, self.datasets.valid, self.config.data.mode)
        self._current = Checkpoint(plan.record, self.progress, self.vocabulary, arrays={})
        self.checkpointer = Checkpointer(self._current, self.state, directory, workers, stop)
        self._plan, self._checkpoint = plan, checkpoint

    def load_weights(self) -> None:
        """The checkpoint's, with all its state, or else starting ones. The step must be recorded first."""
        checkpoint, self._checkpoint = self._checkpoint, None
        plan, current, directory, workers = self._plan, self._current, self._directory, self.workers
        shape, graph = self.state.network.context.shape, plan.graph
        if checkpoint is None:
            self.state.optimizer.weights.upload(plan.take_starting_weights())
            logger.info(f"Starting a run in {directory.path}")
        elif checkpoint.arrays:
            try:
                self.state.restore(workers.own_part(checkpoint.arrays, shape))
            except (KeyError, ValueError) as error:
                raise InputError(f"{directory.path / CHECKPOINT} is damaged: {error}") from error
            epochs, tokens = len(self.progress.history), self.progress.tokens
            logger.info(f"Continuing {directory.path} after epoch {epochs} and {tokens:,} words")
        if workers.leads:
            directory.describe(current, chain.from_iterable(self.datasets.files.values()))
            if checkpoint and checkpoint.arrays:
                directory.publish(replace(current, arrays=checkpoint.arrays), graph, again=True)

    def test_best_model(self) -> None:
        """Score data.test, as `rnnlm eval` does."""
        self.checkpointer.stop_if_asked(heed_time_limit=False)
        config, backend = self.config, self.backend
        if not self.workers.leads or self.datasets.test is None or config.data.test is None:
            return
        if backend.precision != "float32":
            backend = open_backend(self._device, "float32", config.threads)
        name = str(Path(config.data.dir, config.data.test))
        result = score_test_text(SavedModel.read(self._directory.path), backend, self.datasets.test, name)
        self._directory.save_test_result(result.fields())
        logger.info(
            f"Test perplexity: {result.ppl:f}{per_word_figures(result.bits_per_character, result.ppl_word)}"
        )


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
        unseen = int(np.count_nonzero(vocabulary.text_counts == 0))
        return TextSize(self.train.tokens, self.valid.tokens, len(vocabulary), vocabulary.unit, unseen)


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


def _log_plan(plan: Plan) -> None:
    datasets = plan.datasets
    for role, text in (("Training", datasets.train), ("Validation", datasets.valid), ("Test", datasets.test)):
        if text is not None:
            share = text.oovs / max(text.tokens - text.sentences, 1)
            logger.info(
                f"{role} text: {text.sentences:,} sentences, {text.tokens:,} tokens, "
                f"{text.oovs:,} OOVs ({share:.2%})"
            )
    logger.info(f"Model: {plan.graph.parameter_count:,} parameters, a vocabulary of {len(plan.vocabulary):,}")
    if chosen := plan.record.chosen_settings():
        logger.info(f"Chosen: {chosen}")


def _require_memory(plan: Plan, shape: Shape, backend: Backend) -> None:
    """Refuse a model that cannot fit, before the system kills the job without a word. The estimate is low."""
    graph, settings = plan.graph, plan.config.train
    saved = _FLOAT_BYTES * graph.parameter_count * (1 + build_rule(settings).moments + may_average(settings))
    gradients = sum(math.prod(tensor.shape) for tensor in graph.tensors.values() if not tensor.sparse)
    # Each layer's output and its gradient. Logits are worked through in chunks.
    outputs = 2 * shape.rows * sum(layer.size for layer in graph.layers.values() if layer is not graph.output)
    training = saved + _FLOAT_BYTES * (gradients + outputs)
    needs = [(training, memory_limit_bytes(), "this job")]
    if (device_bytes := backend.memory_bytes()) is not None:
        needs = [(training, device_bytes, "the device"), (saved, memory_limit_bytes(), "this job")]
    for needed, available, owner in needs:
        if needed > available:
            raise InputError(
                f"training {graph.parameter_count:,} parameters needs at least {needed / 2**30:,.1f} GiB of "
                f"memory, and {owner} has {available / 2**30:,.1f} GiB: lower model.hidden, model.embedding, "
                "data.vocab_size, train.batch_size or train.bptt"
            )
