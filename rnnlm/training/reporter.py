"""What training shows on standard error: the bar, the log lines and the profile."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from tqdm import tqdm

from rnnlm.backend.program import Timings
from rnnlm.evaluation.perplexity import perplexity
from rnnlm.reader import Batch
from rnnlm.training.learner import UPDATE_SECTION, Learner
from rnnlm.training.progress import EpochResult, Progress

logger = logging.getLogger("rnnlm")


class Reporter:
    """Times an epoch, and keeps `progress.train_seconds`. The loop calls `report` when it is due."""

    def __init__(self, learner: Learner, progress: Progress, epoch_tokens: int, log_words: int) -> None:
        self._learner, self._progress = learner, progress
        self._epoch_tokens, self._log_words = epoch_tokens, log_words
        self._bar: tqdm | None = None
        self._start_interval()

    @contextmanager
    def training_pass(self) -> Iterator[None]:
        self._epoch_started = time.perf_counter() - self._progress.train_seconds
        self._start_interval()
        if sys.stderr.isatty() and logger.isEnabledFor(logging.INFO):
            self._bar = tqdm(
                desc=f"Epoch {self._progress.epoch}",
                total=self._epoch_tokens,
                initial=self._progress.tokens,
                unit=" words",
                unit_scale=True,
                leave=False,
                dynamic_ncols=True,
            )
        try:
            yield
            self._progress.train_seconds = self.epoch_seconds()
        finally:
            if self._bar is not None:
                self._bar.close()
            self._bar = None

    def epoch_seconds(self) -> float:
        return time.perf_counter() - self._epoch_started

    def read(self, batches: Iterator[Batch]) -> Batch:
        asked = time.perf_counter()
        batch = next(batches)
        self._reading_seconds += time.perf_counter() - asked
        return batch

    def is_due(self) -> bool:
        return self._progress.tokens >= self._next_line

    def report(self, logprob: float, tallied_tokens: int) -> None:
        """The arguments cover the epoch so far."""
        tokens, self._progress.train_seconds = self._progress.tokens, self.epoch_seconds()
        if self._bar is not None:
            self._bar.set_postfix_str(f"perplexity {perplexity(logprob, tallied_tokens):.5g}", refresh=False)
            self._bar.update(min(tokens, self._epoch_tokens) - self._bar.n)
        if not self.is_due():
            return
        seconds = time.perf_counter() - self._started
        stepping = seconds - self._reading_seconds
        if self._learner.backend.asynchronous:
            timers = f"step {stepping:.3f} s"
        else:
            updating = self._update_seconds() - self._update_seconds_before
            timers = f"network {stepping - updating:.3f} s, updating {updating:.3f} s"
        with nullcontext() if self._bar is None else tqdm.external_write_mode(sys.stderr):
            logger.info(
                f"epoch {self._progress.epoch}, {tokens:,} words: "
                f"log probability per word {logprob / max(tallied_tokens, 1):.4f}, "
                f"{(tokens - self._tokens_before) / seconds:,.0f} words/s; "
                f"reading {self._reading_seconds:.3f} s, {timers}"
            )
        self._start_interval()

    def _start_interval(self) -> None:
        self._tokens_before = self._progress.tokens
        self._next_line = (self._tokens_before // self._log_words + 1) * self._log_words
        self._reading_seconds = 0.0
        self._update_seconds_before = self._update_seconds()
        self._started = time.perf_counter()

    def _update_seconds(self) -> float:
        return sum(spent for (part, _), spent in self._learner.seconds().items() if part == UPDATE_SECTION)


def log_epoch_time(result: EpochResult) -> None:
    logger.info(
        f"epoch {result.epoch} took {result.seconds:.2f} s: training {result.train_seconds:.2f} s "
        f"({result.train_tokens / result.train_seconds:,.0f} words/s), "
        f"validation {result.seconds - result.train_seconds:.2f} s"
    )


def log_profile(seconds: Timings) -> None:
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
