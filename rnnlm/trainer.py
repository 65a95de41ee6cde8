"""The training loop."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from time import perf_counter

from rnnlm.backend import open_backend
from rnnlm.config.data_files import data_path
from rnnlm.config.schema import Config
from rnnlm.errors import RnnlmError
from rnnlm.evaluation.perplexity import perplexity
from rnnlm.evaluation.validation import score_test_text
from rnnlm.model.file import SavedModel
from rnnlm.reader import Batch
from rnnlm.training.progress import EpochResult
from rnnlm.training.reporter import log_epoch_time, log_profile
from rnnlm.training.run import Run, open_run
from rnnlm.training.schedule import epoch_rates, is_averaging, is_finished, warm_up

logger = logging.getLogger("rnnlm")


def train(
    config: Config, *, profile: bool = False, on_epoch: Callable[[EpochResult], None] | None = None
) -> list[EpochResult]:
    """Train, or continue the run in `config.out`. `on_epoch` gets the epochs already done, too."""
    started = perf_counter()
    with open_run(config, profile) as run:
        history = run.progress.history
        announce = on_epoch if on_epoch and run.workers.leads else lambda result: None
        with run.stop.deferred(), closing(run.texts.training_batches(run.progress)) as batches:
            for result in history:
                announce(result)
            while not is_finished(config.train, history):
                run.keeper.stop_if_asked()
                result = _run_epoch(run, batches)
                run.progress.close_epoch(result)
                run.learner.reset_tally()
                run.keeper.end_epoch()
                announce(result)
                log_epoch_time(result)
            run.keeper.save_and_wait()
        best = min(history, key=lambda result: result.val_ppl)
        logger.info(f"Best validation perplexity: {best.val_ppl:f}, in epoch {best.epoch}")
        if run.workers.leads:
            _test(run)
        epoch_seconds = sum(result.seconds for result in history)
        logger.info(f"Total time: {perf_counter() - started:.2f} s; all epochs: {epoch_seconds:.2f} s")
        if profile:
            log_profile(run.learner.seconds())
    return history


def _run_epoch(run: Run, batches: Iterator[Batch]) -> EpochResult:
    train, progress, learner = run.config.train, run.progress, run.learner
    workers, keeper, reporter = run.workers, run.keeper, run.reporter
    rate_at = epoch_rates(train, progress.history, run.epoch_tokens)
    averaging = is_averaging(train, progress.history)
    if averaging and not learner.averaged_steps:
        logger.info(f"Averaging the weights from epoch {progress.epoch} on")

    with reporter.training_pass():
        while progress.tokens < run.epoch_tokens:
            batch = reporter.read(batches)
            learner.step(batch, rate_at(progress.tokens) * warm_up(train, learner.steps), averaging)
            progress.tokens += batch.tokens
            # A step does not wait for the device, but a tally does, so it is seldom taken.
            if workers.any(keeper.is_due() or reporter.is_due()):
                reporter.report(*_tally(run))
                keeper.look()
        train_ppl = perplexity(*_tally(run))

    # Every worker takes the leader's figure, so that none can follow another schedule.
    validation = workers.gather(run.validator.validate(learner.current_model(), keeper.stop_if_asked))[0]
    _require_finite(run, validation.logprob)
    return EpochResult(
        epoch=progress.epoch,
        lrate=rate_at(0),
        train_ppl=train_ppl,
        val_ppl=validation.ppl,
        train_tokens=progress.tokens,
        val_tokens=validation.tokens,
        train_seconds=progress.train_seconds,
        seconds=reporter.epoch_seconds(),
    )


def _tally(run: Run) -> tuple[float, int]:
    """The epoch's log probability so far, over all workers, and the tokens that it covers."""
    own_logprob, tokens = run.learner.tally()
    logprob = sum(run.workers.gather(own_logprob))
    _require_finite(run, logprob)
    return logprob, tokens


def _require_finite(run: Run, logprob: float) -> None:
    if not math.isfinite(logprob):
        train = run.config.train
        clipping = f"train.clip (now {train.clip:g})" if train.clip else "set train.clip"
        kept = f". The best model so far is intact in {run.config.out}" if run.progress.history else ""
        raise RnnlmError(
            f"training diverged in epoch {run.progress.epoch}, as the loss is not finite: "
            f"lower train.lrate (now {train.lrate:g}) or {clipping}, in a new run{kept}"
        )


def _test(run: Run) -> None:
    """Score data.test with the best model, as `rnnlm eval` does."""
    config = run.config
    if run.texts.test is None or config.data.test is None:
        return
    backend = run.learner.backend
    if backend.precision != "float32":
        backend = open_backend(run.device, "float32", config.threads)
    name = str(data_path(config, config.data.test))
    result = score_test_text(SavedModel.read(run.directory.path), backend, run.texts.test, name)
    run.directory.save_test_result(result)
    logger.info(f"Test perplexity: {result.ppl:f}")
