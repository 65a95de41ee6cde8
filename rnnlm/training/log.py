"""What training shows: the epochs, and on standard error the bar, the log lines and the profile."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from tqdm import tqdm

from rnnlm.backend.program import Timings
from rnnlm.config.schema import TrainSettings
from rnnlm.evaluation.perplexity import perplexity
from rnnlm.training import optimizers, schedule
from rnnlm.training.schedule import EpochResult, Progress

logger = logging.getLogger("rnnlm")


class _Stopwatch:
    seconds = 0.0

    def __enter__(self) -> None:
        self.seconds -= time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter()


class TrainingLog:
    """The loop calls `report` when it is due. `step_seconds` gives the time in each operation so far."""

    def __init__(
        self,
        settings: TrainSettings,
        progress: Progress,
        epoch_tokens: int,
        step_seconds: Callable[[], Timings],
        on_epoch: Callable[[EpochResult], None] | None,
    ) -> None:
        self._settings, self._progress, self._epoch_tokens = settings, progress, epoch_tokens
        self._step_seconds, self._on_epoch = step_seconds, on_epoch or (lambda result: None)
        self._at_most = "" if settings.patience is None else "at most "
        self._bar: tqdm | None = None
        self._start_interval()

    def reprint_epochs(self) -> None:
        for result in self._progress.history:
            self._on_epoch(result)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Around an epoch's steps."""
        settings, history = self._settings, self._progress.history
        if history and schedule.average_share(settings, history) > schedule.average_share(
            settings, history[:-1]
        ):
            logger.info(f"Averaging the weights from epoch {self._progress.epoch} on")
        self._start_interval()
        if sys.stderr.isatty() and logger.isEnabledFor(logging.INFO):
            self._bar = tqdm(
                desc=f"Epoch {self._epoch()}",
                total=self._epoch_tokens,
                initial=self._progress.tokens,
                unit=" words",
                unit_scale=True,
                leave=False,
                dynamic_ncols=True,
            )
        try:
            yield
        finally:
            if self._bar is not None:
                self._bar.close()
            self._bar = None

    def is_due(self) -> bool:
        return self._progress.tokens >= self._next_line

    def report(self, logprob: float) -> None:
        """`logprob` is the mean over the epoch so far."""
        tokens = self._progress.tokens
        if self._bar is not None:
            self._bar.set_postfix_str(
                f"perplexity {perplexity(logprob, 1):.5g}, {self._time_left()}", refresh=False
            )
            self._bar.update(min(tokens, self._epoch_tokens) - self._bar.n)
        if not self.is_due():
            return
        seconds = time.perf_counter() - self._started
        stepping, updating = (
            seconds - self.reading.seconds,
            self._update_seconds() - self._update_seconds_before,
        )
        # A GPU's operations are not timed one by one.
        timers = (
            f"network {stepping - updating:.3f} s, updating {updating:.3f} s"
            if updating
            else f"step {stepping:.3f} s"
        )
        with nullcontext() if self._bar is None else tqdm.external_write_mode(sys.stderr):
            logger.info(
                f"epoch {self._epoch()}, {tokens:,} words: log probability per word {logprob:.4f}, "
                f"{(tokens - self._tokens_before) / seconds:,.0f} words/s; "
                f"reading {self.reading.seconds:.3f} s, {timers}; {self._time_left()}"
            )
        self._start_interval()

    def end_epoch(self, result: EpochResult) -> None:
        self._on_epoch(result)
        finished = schedule.is_finished(self._settings, self._progress.history)
        logger.info(
            f"epoch {result.epoch} took {result.seconds:.2f} s: training {result.train_seconds:.2f} s "
            f"({result.train_tokens / result.train_seconds:,.0f} words/s), "
            f"validation {result.seconds - result.train_seconds:.2f} s"
            + per_word_figures(result.val_bits_per_character, result.val_ppl_word)
            + ("" if finished else f"; {self._time_left()}")
        )

    def best_epoch(self) -> None:
        best = min(self._progress.history, key=lambda result: result.val_ppl)
        figures = per_word_figures(best.val_bits_per_character, best.val_ppl_word)
        logger.info(f"Best validation perplexity: {best.val_ppl:f}, in epoch {best.epoch}{figures}")

    def end_run(self, seconds: float, profile: bool) -> None:
        epoch_seconds = sum(result.seconds for result in self._progress.history)
        logger.info(f"Total time: {seconds:.2f} s; all epochs: {epoch_seconds:.2f} s")
        if profile:
            _log_profile(self._step_seconds())

    def _epoch(self) -> str:
        return f"{self._progress.epoch} of {self._at_most}{self._settings.epochs}"

    def _time_left(self) -> str:
        """At the speed of this epoch and the last. Validation counts once it has been timed."""
        progress, last = self._progress, self._progress.history[-1:]
        epochs_left = self._settings.epochs - len(progress.history)
        seconds = progress.train_seconds + sum(result.train_seconds for result in last)
        tokens = progress.tokens + sum(result.train_tokens for result in last)
        training = max(0, epochs_left * self._epoch_tokens - progress.tokens) * seconds / max(tokens, 1)
        validation = epochs_left * sum(result.seconds - result.train_seconds for result in last)
        return f"{self._at_most}{tqdm.format_interval(training + validation)} left"

    def _start_interval(self) -> None:
        self._tokens_before, log_words = self._progress.tokens, self._settings.log_words
        self._next_line = (self._tokens_before // log_words + 1) * log_words
        self.reading = _Stopwatch()
        self._update_seconds_before = self._update_seconds()
        self._started = time.perf_counter()

    def _update_seconds(self) -> float:
        return sum(spent for (part, _), spent in self._step_seconds().items() if part == optimizers.SECTION)


def per_word_figures(bits_per_character: float | None, ppl_word: float | None) -> str:
    """For a model of characters, bytes or pieces, the figures that compare across units."""
    if bits_per_character is None:
        return ""
    return f"; {bits_per_character:.4f} bits per character, perplexity {ppl_word:.2f} per word"


def _log_profile(seconds: Timings) -> None:
    total = sum(seconds.values())
    if not total:
        return
    widths = [max(len("operation"), *map(len, column)) for column in zip(*seconds, strict=True)]
    logger.info(f"{'layer':{widths[0]}}  {'operation':{widths[1]}}  {'seconds':>9}  {'share':>6}")
    for (layer, operation), spent in [
        *sorted(seconds.items(), key=lambda item: -item[1]),
        (("total", ""), total),
    ]:
        logger.info(f"{layer:{widths[0]}}  {operation:{widths[1]}}  {spent:9.3f}  {spent / total:6.1%}")
