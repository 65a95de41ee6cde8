"""Training: truncated back-propagation through time, with the rate halved when validation stalls.

This file is the algorithm, and the only one that advances a run's `Progress`. What a batch job needs besides
(checkpoints, signals, workers, the log) is in training/, and only reads it.
"""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from time import perf_counter

from rnnlm.backend.program import Array, Timings
from rnnlm.config.schema import Config
from rnnlm.errors import RnnlmError
from rnnlm.evaluation.perplexity import perplexity
from rnnlm.reader import Batch, Reader
from rnnlm.training import schedule
from rnnlm.training.log import TrainingLog
from rnnlm.training.schedule import EpochResult
from rnnlm.training.setup import Run, open_run
from rnnlm.training.state import TrainingState


def train(
    config: Config, *, profile: bool = False, on_epoch: Callable[[EpochResult], None] | None = None
) -> list[EpochResult]:
    """Train, or continue the run in `config.out`. `on_epoch` gets the epochs already done, too."""
    started = perf_counter()
    with open_run(config, profile) as run:
        settings, progress = run.config.train, run.progress
        run.state.verify(TrainStep)
        step = TrainStep(run.state, run.workers.gradient_sum(run.backend))
        run.load_weights()
        log = TrainingLog(
            settings, progress, run.epoch_tokens, step.seconds, on_epoch if run.workers.leads else None
        )

        with run.checkpointer, closing(_batches(run)) as batches:
            log.reprint_epochs()
            while not schedule.is_finished(settings, progress.history):
                result = _epoch(run, step, batches, log)
                progress.history.append(result)
                progress.tokens, progress.train_seconds = 0, 0.0
                run.state.loss.reset()
                run.checkpointer.end_epoch()
                log.end_epoch(result)

        log.best_epoch()
        run.test_best_model()
        log.end_run(perf_counter() - started, profile)
    return progress.history


class TrainStep:
    """One step on one batch.

    The calls in `__init__` compute nothing. They record the step's kernels, which `__call__` then replays
    with no Python between them.
    """

    def __init__(self, state: TrainingState, sum_over_workers: Callable[[Array], None] | None = None) -> None:
        self.state, self._sum_over_workers = state, sum_over_workers
        network, optimizer, backend = state.network, state.optimizer, state.backend
        with backend.training_step(), backend.record() as self._program:
            optimizer.catch_up()
            network.forward()
            state.loss.accumulate()
            network.backward()
            # Workers add up their gradients at this point, so for them the rest is a second program.
            with backend.record() if sum_over_workers else nullcontext() as self._rest:
                optimizer.clip()
                optimizer.update()

    def __call__(self, batch: Batch, lrate: float, average_share: float = 0.0) -> None:
        """On a GPU this returns before the work is done."""
        options = self.state.load(batch, lrate, average_share)
        self._program.run(*options)
        if self._sum_over_workers and self._rest:
            for block in self.state.optimizer.gradients.blocks():
                self._sum_over_workers(block)
            self._rest.run()

    def seconds(self) -> Timings:
        return self._program.seconds() | (self._rest.seconds() if self._rest else {})


def _batches(run: Run) -> Generator[Batch, None, None]:
    """Pass after pass over the training text, each with a fresh reader, from where the run has got to."""
    settings, progress = run.config.train, run.progress
    while True:
        seed = run.config.seed, progress.pass_number
        reader = Reader(
            run.datasets.train,
            run.vocabulary,
            mode=run.config.data.mode,
            sequences=settings.batch_size,
            window=settings.bptt,
            shuffle_seed=seed if settings.shuffle else None,
            training_seed=seed,
            reset_rate=settings.reset_rate,
        )
        with closing(reader.batches(progress.pass_batches)) as batches:
            for batch in batches:
                progress.pass_batches += 1
                yield batch
        progress.pass_number, progress.pass_batches = progress.pass_number + 1, 0


def _epoch(run: Run, step: TrainStep, batches: Iterator[Batch], log: TrainingLog) -> EpochResult:
    """Train on an epoch's tokens, and validate."""
    settings, progress, optimizer = run.config.train, run.progress, run.state.optimizer
    # Under `halve`, this is train.lrate halved once for each epoch that did not beat the best before it.
    lrate_at = schedule.epoch_rates(settings, progress.history, run.epoch_tokens)
    average_share = schedule.average_share(settings, progress.history)
    run.checkpointer.stop_if_asked()
    started = perf_counter() - progress.train_seconds

    with log.training():
        while progress.tokens < run.epoch_tokens:
            with log.reading:
                batch = next(batches)
            step(
                batch, lrate_at(progress.tokens) * schedule.warm_up(settings, optimizer.steps), average_share
            )
            progress.tokens += batch.tokens
            progress.train_seconds = perf_counter() - started
            # Reading the loss waits for the device, so it is seldom done.
            if run.workers.any(log.is_due() or run.checkpointer.is_due()):
                log.report(_training_logprob(run))
                run.checkpointer.poll()
        train_ppl = perplexity(_training_logprob(run), 1)
        progress.train_seconds = perf_counter() - started

    validation = run.validator.validate(optimizer.current_weights(), run.checkpointer.stop_if_asked)
    # Every worker takes the leader's figure, so that none can follow another schedule.
    validation = run.workers.gather(validation)[0]
    _require_finite(run, validation.logprob)
    return EpochResult(
        epoch=progress.epoch,
        lrate=lrate_at(0),
        train_ppl=train_ppl,
        val_ppl=validation.ppl,
        train_tokens=progress.tokens,
        val_tokens=validation.tokens,
        train_seconds=progress.train_seconds,
        seconds=perf_counter() - started,
        val_ppl_word=validation.ppl_word,
        val_bits_per_character=validation.bits_per_character,
    )


def _training_logprob(run: Run) -> float:
    """For each token of the epoch so far, over all workers."""
    logprob = sum(run.workers.gather(run.state.loss.mean_logprob()))
    _require_finite(run, logprob)
    return logprob


def _require_finite(run: Run, logprob: float) -> None:
    if not math.isfinite(logprob):
        settings = run.config.train
        clipping = f"train.clip (now {settings.clip:g})" if settings.clip else "set train.clip"
        kept = f". The best model so far is intact in {run.config.out}" if run.progress.history else ""
        raise RnnlmError(
            f"training diverged in epoch {run.progress.epoch}, as the loss is not finite: "
            f"lower train.lrate (now {settings.lrate:g}) or {clipping}, in a new run{kept}"
        )
