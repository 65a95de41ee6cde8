"""All that training changes on the device: the network's state, the weights, the optimiser and the loss."""

from collections.abc import Callable, Mapping

import numpy as np

from rnnlm.backend.plain import Backend
from rnnlm.model.graph import Graph
from rnnlm.model.layer import Phase, Shape
from rnnlm.model.network import Network, trial_batch, trial_shape, trial_values
from rnnlm.model.parameters import Weights
from rnnlm.reader import Batch
from rnnlm.training.loss import EXACT, TrainingLoss
from rnnlm.training.optimizers import Optimizer, Rule


class TrainingState:
    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        shape: Shape,
        rule: Rule,
        *,
        clip: float = 0.0,
        seed: int = 0,
        averaging: bool = False,
        epoch_tokens: int = 0,
    ) -> None:
        self.backend, self._seed = weights.backend, seed
        # Each worker keeps the rows of the whole batch, since their gradients are added up.
        capacities = graph.most_rows_used(shape.steps * shape.all_sequences)
        self._all_rows = {}
        if not rule.skips_rows:
            capacities = dict.fromkeys(graph.tables, graph.output.size)
            self._all_rows = dict.fromkeys(graph.tables, np.arange(graph.output.size))
        self.optimizer = Optimizer(weights, capacities, rule, clip, averaging)
        self.network = Network(graph, weights, Phase.TRAIN, shape, self.optimizer.gradients)
        self.loss = TrainingLoss(self.network, epoch_tokens)

    def load(self, batch: Batch, lrate: float, average_share: float) -> tuple[str, ...]:
        """Send the device what the next step needs. Returns the options to run it with."""
        network, optimizer = self.network, self.optimizer
        if exact := self.loss.count(batch):
            optimizer.catch_up_all()
        network.load(batch)
        network.draw(self._seed, optimizer.steps + 1)
        network.send()
        optimizer.prepare(self._all_rows or network.rows_used(batch), lrate, average_share)
        return (EXACT,) if exact else ()

    def snapshot(self, copy: bool = True) -> dict[str, np.ndarray]:
        """All that the next step depends on, in a form that suits any device."""
        states = {f"state/{name}": self.backend.download(x) for name, x in self.network.context.state.items()}
        return self.optimizer.snapshot(copy) | self.loss.snapshot() | states

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Once the step is recorded, which allocates the recurrent state."""
        self.optimizer.restore(arrays)
        self.loss.restore(arrays)
        for name, state in self.network.context.state.items():
            self.backend.upload(state, arrays[f"state/{name}"])

    def verify(self, record_step: Callable[["TrainingState"], Callable[[Batch, float, float], None]]) -> None:
        """Check this model's kernels against the plain path, where the back end asks for that."""
        graph, shape = self.network.graph, trial_shape(self.network.context.shape)
        rule, clip, averaging = (
            self.optimizer.rule,
            self.optimizer.max_norm,
            self.optimizer.average is not None,
        )
        # SGD's step must stand clear of the weights' rounding. Adam's must not: a tiny gradient flips it.
        lrate = 1e-4 if rule.moments else 100.0

        def one_step(backend: Backend) -> dict[str, np.ndarray]:
            weights, start = Weights(backend, graph.tensors), trial_values(graph)
            weights.upload(start)
            trial = TrainingState(graph, weights, shape, rule, clip=clip, averaging=averaging)
            record_step(trial)(trial_batch(shape, graph.output.size), lrate, float(averaging))
            results = {
                f"the gradient of {name}": x for name, x in trial.optimizer.gradients.download().items()
            }
            trial.optimizer.catch_up_all()
            results |= trial.snapshot()
            # Too small beside its two terms to be compared by itself.
            results["logprob"] += results.pop("correction")
            if not rule.moments:
                # Plain SGD's step shows the gradient far better than its result does.
                results |= {f"the step of {name}": results[f"weights/{name}"] - start[name] for name in start}
            return results

        self.backend.verify(
            (graph.configs, graph.output.size, shape, rule.formula.__name__, averaging), one_step
        )
