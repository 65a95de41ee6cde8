"""One training step, recorded once and replayed: forward, backward, update."""

from collections.abc import Callable, Mapping

import numpy as np

from rnnlm.backend.formula import Value, where
from rnnlm.backend.plain import Backend
from rnnlm.backend.program import Array, Timings
from rnnlm.model.graph import Graph
from rnnlm.model.layer import Phase, Shape
from rnnlm.model.network import Network, trial_batch, trial_shape, trial_values
from rnnlm.model.outputs.sampled import EXACT, SampledOutput
from rnnlm.model.parameters import Arena, Gradients, Weights
from rnnlm.reader import Batch
from rnnlm.training.optimizers import Optimizer
from rnnlm.training.update import average, record_update

UPDATE_SECTION = "(update)"
# A sampled softmax works out exact log probabilities for one batch in this many.
EXACT_EVERY = 32
_AVERAGE = "average"


def _counted(logprob: Value, mask: Value) -> Value:
    return where(mask > 0, logprob, 0.0)


def _add_exactly(high: Value, low: Value, term: Value) -> tuple[Value, Value]:
    """Kahan's sum: two floats hold a total that one would round, with no trip to the host."""
    term = term + low
    total = high + term
    return total, term - (total - high)


class Learner:
    """Trains `weights` on batches of one shape. Nothing but `tally` and `snapshot` waits for the device.

    `share_gradients`, for workers, must add up its array over all of them, in place.
    """

    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        shape: Shape,
        optimizer: Optimizer,
        *,
        clip: float = 0.0,
        seed: int = 0,
        phase: Phase = Phase.TRAIN,
        averaging: bool = False,
        share_gradients: Callable[[Array], None] | None = None,
    ) -> None:
        backend = self.backend = weights.backend
        self.graph, self.weights, self.optimizer, self.clip, self.seed = graph, weights, optimizer, clip, seed
        self.gradients = Gradients(
            backend, graph.tensors, sparse=optimizer.sparse and share_gradients is None
        )
        self.moments = [Arena(backend, graph.tensors) for _ in range(optimizer.moments)]
        self.average = Weights(backend, graph.tensors) if averaging else None
        self.steps = self.averaged_steps = 0
        self._share_gradients = share_gradients
        self._sampling = isinstance(graph.output, SampledOutput) and phase is Phase.TRAIN
        self._logprob = backend.zeros(2, 1)
        self._tallied_tokens = self._tallied_steps = 0

        count = 1 + len(optimizer.settings(1, 0.0))
        self.network = Network(
            graph, weights, phase, shape, self.gradients, {"settings": ((count, 1), backend.real)}
        )
        self._settings = self.network.feed.host["settings"][:, 0]
        with backend.record() as self._program:
            self.network.forward()
            self.network.backward()
            self._record_tally()
            if share_gradients is None:
                self._record_update()
        with backend.record() as self._after_sharing:
            if share_gradients is not None:
                self._record_update()

    def _record_tally(self) -> None:
        backend, context = self.backend, self.network.context
        total, parts = backend.zeros(1, 1), [self._logprob[:1], self._logprob[1:]]
        with backend.section(self.graph.output.name), backend.only_with(EXACT), backend.side_stream():
            backend.sum(_counted, 1, total, context.logprob.T, context.mask.T)
            backend.map(_add_exactly, parts, *parts, total)

    def _record_update(self) -> None:
        share, *settings = (row[None] for row in self.network.feed.device["settings"])
        with self.backend.section(UPDATE_SECTION):
            record_update(self.weights, self.gradients, self.moments, self.optimizer, self.clip, settings)
            if self.average is not None:
                with self.backend.only_with(_AVERAGE):
                    self.backend.map(average, self.average.flat, self.average.flat, self.weights.flat, share)

    def step(self, batch: Batch, lrate: float, averaging: bool = False) -> None:
        """Learn from a batch of all the workers' sequences."""
        network = self.network
        options: tuple[str, ...] = (_AVERAGE,) if averaging else ()
        if not self._sampling or self._tallied_steps % EXACT_EVERY == 0:
            options += (EXACT,)
            self._tallied_tokens += batch.tokens
        self.steps += 1
        self._tallied_steps += 1
        self.averaged_steps += averaging
        network.load(batch)
        network.draw(self.seed, self.steps)
        self._settings[:] = 1 / max(self.averaged_steps, 1), *self.optimizer.settings(self.steps, lrate)
        network.feed.send()
        self._program.run(*options)
        if self._share_gradients is not None:
            self._share_gradients(self.gradients.flat)
            self._after_sharing.run(*options)

    def tally(self) -> tuple[float, int]:
        """Since `reset_tally`: this worker's log probability, and the tokens of all workers that it covers.

        The first is not finite once training has diverged.
        """
        with np.errstate(invalid="ignore"):
            return float(self.backend.download(self._logprob).sum(dtype=np.float64)), self._tallied_tokens

    def reset_tally(self) -> None:
        self.backend.upload(self._logprob, 0.0)
        self._tallied_tokens = self._tallied_steps = 0

    def current_model(self) -> Weights:
        """The weights to validate and save, ready for use: the average, once there is one."""
        weights = self.average if self.average is not None and self.averaged_steps else self.weights
        weights.refresh()
        return weights

    def seconds(self) -> Timings:
        """Time so far by (layer or UPDATE_SECTION, operation). On a GPU it is empty unless profiling."""
        return self._program.seconds() | self._after_sharing.seconds()

    def _arenas(self) -> dict[str, Arena]:
        arenas = {"weights": self.weights} | {f"moment{i}": moment for i, moment in enumerate(self.moments)}
        return arenas | ({} if self.average is None else {"average": self.average})

    def snapshot(self) -> dict[str, np.ndarray]:
        """All that the next step depends on, in a form that suits any device.

        "logprob" and the names under "state/" (a row for each sequence) are this worker's own.
        """
        arrays = {
            f"{group}/{name}": value
            for group, arena in self._arenas().items()
            for name, value in arena.download().items()
        }
        arrays |= {
            f"state/{name}": self.backend.download(state)
            for name, state in self.network.context.state.items()
        }
        counts = self.steps, self.averaged_steps, self._tallied_tokens, self._tallied_steps
        return arrays | {
            "logprob": self.backend.download(self._logprob),
            "counts": np.array(counts, np.int64),
        }

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        for group, arena in self._arenas().items():
            arena.upload({name: arrays[f"{group}/{name}"] for name in arena.tensors})
        for name, state in self.network.context.state.items():
            self.backend.upload(state, arrays[f"state/{name}"])
        self.backend.upload(self._logprob, arrays["logprob"])
        self.steps, self.averaged_steps, self._tallied_tokens, self._tallied_steps = arrays["counts"].tolist()

    def verify(self) -> None:
        """Check this model's kernels against the plain path, where the back end asks for that."""
        graph, phase, shape = self.graph, self.network.context.phase, trial_shape(self.network.context.shape)
        # SGD's step must stand clear of the weights' rounding. Adam's must not: a tiny gradient flips it.
        lrate = 1e-4 if self.moments else 100.0

        def one_step(backend: Backend) -> dict[str, np.ndarray]:
            weights, start = Weights(backend, graph.tensors), trial_values(graph)
            weights.upload(start)
            trial = Learner(graph, weights, shape, self.optimizer, clip=self.clip, phase=phase)
            trial.step(trial_batch(shape, graph.output.size), lrate)
            results = trial.snapshot()
            if not self.moments:
                # Plain SGD's step shows the gradient, rows of tables included, far better than its result.
                results |= {f"the step of {name}": results[f"weights/{name}"] - start[name] for name in start}
            return results | {
                f"the gradient of {name}": value for name, value in trial.gradients.download().items()
            }

        self.backend.verify(
            (graph.configs, graph.output.size, phase, shape, self.optimizer.rule.__name__), one_step
        )
