"""Setting a run up, new or continued."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain

from rnnlm.backend import open_backend
from rnnlm.backend.plain import Backend
from rnnlm.config.data_files import require_data
from rnnlm.config.parse import CHECKPOINT
from rnnlm.config.schema import Config
from rnnlm.errors import InputError
from rnnlm.evaluation.validation import Validator
from rnnlm.model.parameters import Weights
from rnnlm.training.checkpoint import Checkpoint, restore_arrays
from rnnlm.training.continuation import require_same_files, require_same_settings
from rnnlm.training.keeper import Keeper
from rnnlm.training.learner import Learner
from rnnlm.training.materials import Blueprint, Texts, plan_model
from rnnlm.training.memory import require_memory
from rnnlm.training.optimizers import build_optimizer
from rnnlm.training.progress import Progress
from rnnlm.training.reporter import Reporter
from rnnlm.training.run_directory import RunDirectory
from rnnlm.training.schedule import may_average
from rnnlm.training.signals import StopRequests
from rnnlm.training.workers import Workers, join_workers

logger = logging.getLogger("rnnlm")


@dataclass(frozen=True)
class Run:
    config: Config
    device: str
    texts: Texts
    epoch_tokens: int
    progress: Progress
    learner: Learner
    validator: Validator
    workers: Workers
    directory: RunDirectory
    stop: StopRequests
    keeper: Keeper
    reporter: Reporter


@contextmanager
def open_run(config: Config, profile: bool) -> Iterator[Run]:
    """However the block ends, the saves that were begun are on disk before the directory is let go."""
    with StopRequests(config.train.max_seconds) as stop, join_workers(config.train) as workers:
        require_data(config)
        directory = RunDirectory(config)
        with directory.claimed() if workers.leads else nullcontext():
            # The others read nothing until the leader holds the directory.
            workers.gather(None)
            run = _set_up(config, profile, directory, workers, stop)
            try:
                yield run
            finally:
                run.keeper.flush()
            # The others stay until the leader has scored the test text.
            workers.gather(None)


def _set_up(
    config: Config, profile: bool, directory: RunDirectory, workers: Workers, stop: StopRequests
) -> Run:
    train = config.train
    if train.lrate is None:
        raise InputError("train.lrate is not set: make the config with load_config, which fills in defaults")
    checkpoint = directory.read_checkpoint()
    if checkpoint:
        require_same_settings(config, checkpoint)
    device = workers.claim_device(config.device)
    backend = open_backend(device, config.precision, config.threads, profile)
    sharing = f"; {workers.size} workers" if workers.size > 1 else ""
    logger.info(f"Device: {backend.description}; precision: {backend.precision}{sharing}")

    blueprint = plan_model(config, checkpoint)
    graph, vocabulary = blueprint.graph, blueprint.vocabulary
    logger.info(f"Model: {graph.parameter_count:,} parameters, a vocabulary of {len(vocabulary):,}")
    copies = 1 + build_optimizer(train).moments + may_average(train)
    require_memory(graph, workers.shape(train), copies, backend.memory_bytes())
    texts = Texts(config, vocabulary)
    if checkpoint:
        require_same_files(config, checkpoint, texts.files, texts.digests)
    progress = checkpoint.progress if checkpoint else Progress()
    starts = workers.gather((texts.digests, progress))
    if any(start != starts[0] for start in starts):
        raise InputError(f"the workers do not all see the same data files and the same {directory.path}")

    learner = _build_learner(config, blueprint, backend, workers)
    if checkpoint:
        try:
            restore_arrays(learner, workers, checkpoint.arrays)
        except (KeyError, ValueError) as error:
            raise InputError(f"{directory.path / CHECKPOINT} is damaged: {error}") from error
        logger.info(
            f"Continuing {directory.path} after epoch {progress.epoch - 1} and {progress.tokens:,} words"
        )
    else:
        learner.weights.upload(blueprint.starting_weights(config))
        logger.info(f"Starting a run in {directory.path}")
    validator = Validator(graph, vocabulary, texts.valid, config.data.mode)
    validator.prepare(learner.current_model())
    if workers.leads:
        directory.describe(vocabulary, chain.from_iterable(texts.files.values()))
        if checkpoint:
            directory.publish(checkpoint, graph)

    epoch_tokens = train.epoch_words or texts.train.tokens
    live = Checkpoint(config, texts.digests, progress, vocabulary, arrays={})
    keeper = Keeper(live, learner, directory, workers, stop)
    reporter = Reporter(learner, progress, epoch_tokens, train.log_words)
    return Run(
        config,
        device,
        texts,
        epoch_tokens,
        progress,
        learner,
        validator,
        workers,
        directory,
        stop,
        keeper,
        reporter,
    )


def _build_learner(config: Config, blueprint: Blueprint, backend: Backend, workers: Workers) -> Learner:
    learner = Learner(
        blueprint.graph,
        Weights(backend, blueprint.graph.tensors),
        workers.shape(config.train),
        build_optimizer(config.train),
        clip=config.train.clip or 0.0,
        seed=config.seed,
        averaging=may_average(config.train),
        share_gradients=workers.gradient_sharer(backend),
    )
    learner.verify()
    return learner
