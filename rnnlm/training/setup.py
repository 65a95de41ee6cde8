"""Setting a run up, new or continued."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path

from rnnlm.backend import open_backend
from rnnlm.backend.plain import Backend
from rnnlm.config.data_files import require_data
from rnnlm.config.keys import FIXED_DEFAULTS, config_values
from rnnlm.config.parse import checked_config
from rnnlm.config.schema import Config
from rnnlm.errors import InputError
from rnnlm.evaluation.validation import Validator, score_test_text
from rnnlm.files import CHECKPOINT
from rnnlm.model.file import SavedModel
from rnnlm.model.layer import Shape
from rnnlm.model.parameters import Weights
from rnnlm.resources import memory_limit_bytes
from rnnlm.training.checkpoint import Checkpoint
from rnnlm.training.checkpointer import Checkpointer
from rnnlm.training.log import per_word_figures
from rnnlm.training.optimizers import build_rule
from rnnlm.training.plan import Plan, plan_continued_run, plan_new_run
from rnnlm.training.progress import Progress
from rnnlm.training.run_directory import RunDirectory
from rnnlm.training.schedule import is_finished, may_average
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
        logger.info(f"Device: {self.backend.description}; precision: {self.backend.precision}{sharing}")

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
