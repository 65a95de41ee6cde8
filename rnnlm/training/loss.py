"""The training text's log probability over an epoch, added up on the device.

A sampled softmax estimates it for every token, a little too high. So now and then a few tokens are scored
by the full softmax too, and their mean difference corrects the estimate.
"""

from collections.abc import Mapping

import numpy as np

from rnnlm.arithmetic import ceil_div
from rnnlm.backend.formula import Value, where
from rnnlm.backend.program import Array
from rnnlm.model.network import Network
from rnnlm.model.outputs.sampled import SampledOutput
from rnnlm.reader import Batch

# The program option under which the full softmax is worked out.
EXACT = "exact"
EXACT_TOKENS = 256
MOST_EXACT_STEPS_IN_AN_EPOCH = 32
# By name in a checkpoint. Each worker has its own.
SUMS = ("logprob", "correction")


def _counted(mask: Value, logprob: Value, less: Value = 0.0) -> Value:
    return where(mask > 0, logprob - less, 0.0)


def _add_exactly(high: Value, low: Value, term: Value) -> tuple[Value, Value]:
    """Kahan's sum: two floats hold a total that one would round, with no trip to the host."""
    term = term + low
    total = high + term
    return total, term - (total - high)


class TrainingLoss:
    def __init__(self, network: Network, epoch_tokens: int) -> None:
        self._context, self._output = network.context, network.graph.output
        shape = self._context.shape
        self._sums = {name: self._context.backend.zeros(2, 1) for name in SUMS}
        self._tokens = self._exact_tokens = self._steps = 0
        self._exact_window = min(shape.steps, ceil_div(EXACT_TOKENS, shape.all_sequences))
        # The full softmax costs in proportion to the vocabulary, so the wait between two grows with it.
        wait = max(self._output.size // 2, epoch_tokens // MOST_EXACT_STEPS_IN_AN_EPOCH)
        self._exact_every = ceil_div(wait, shape.steps * shape.all_sequences)

    def accumulate(self) -> None:
        """Record the adding up, after the forward pass."""
        context, backend = self._context, self._context.backend
        with backend.section(self._output.name):
            self._add("logprob", context.mask, context.logprob)
            if isinstance(self._output, SampledOutput):
                with backend.only_with(EXACT):
                    exact = self._output.exact_logprobs(context, self._exact_window)
                    self._add("correction", context.mask[: len(exact)], exact, context.logprob[: len(exact)])

    def count(self, batch: Batch) -> bool:
        """Returns whether the step on this batch is to run with EXACT."""
        exact = isinstance(self._output, SampledOutput) and self._steps % self._exact_every == 0
        self._steps += 1
        self._tokens += batch.tokens
        if exact:
            self._exact_tokens += int(np.count_nonzero(batch.mask[: self._exact_window]))
        return exact

    def mean_logprob(self) -> float:
        """This worker's term of the mean over all workers' tokens. Not finite once training has diverged."""
        with np.errstate(invalid="ignore"):
            logprob, correction = (
                self._context.backend.download(self._sums[name]).sum(dtype=np.float64) for name in SUMS
            )
            return float(logprob / max(self._tokens, 1) + correction / max(self._exact_tokens, 1))

    def reset(self) -> None:
        for total in self._sums.values():
            self._context.backend.upload(total, 0.0)
        self._tokens = self._exact_tokens = self._steps = 0

    def snapshot(self) -> dict[str, np.ndarray]:
        sums = {name: self._context.backend.download(total) for name, total in self._sums.items()}
        return sums | {"loss_counts": np.array([self._tokens, self._exact_tokens, self._steps])}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, total in self._sums.items():
            self._context.backend.upload(total, arrays[name])
        self._tokens, self._exact_tokens, self._steps = arrays["loss_counts"].tolist()

    def _add(self, name: str, *columns: Array) -> None:
        backend = self._context.backend
        term, parts = backend.zeros(1, 1), [self._sums[name][:1], self._sums[name][1:]]
        with backend.side_stream():
            backend.sum(_counted, 1, term, *(column.T for column in columns))
            backend.map(_add_exactly, parts, *parts, term)
