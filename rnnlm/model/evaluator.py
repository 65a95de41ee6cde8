"""Log probabilities under weights that stay as they are."""

import numpy as np

from rnnlm.backend.plain import Backend
from rnnlm.model.graph import Graph
from rnnlm.model.layer import Phase, Shape
from rnnlm.model.network import Network, trial_planes, trial_shape, trial_values
from rnnlm.model.parameters import Weights


class Evaluator:
    """Scores windows of one shape, carrying the state from each to the next."""

    def __init__(
        self, graph: Graph, weights: Weights, shape: Shape, phase: Phase = Phase.TEST, bulk: bool = False
    ) -> None:
        self.network = Network(graph, weights, phase, shape, bulk=bulk)
        with weights.backend.record() as self.program:
            self.network.record_loss()

    def logprobs(self, planes: np.ndarray) -> np.ndarray:
        """ln P of each target, [T, B]. Under padding it means nothing."""
        network = self.network
        network.planes[...] = planes
        network.feed.send()
        self.program.run()
        return network.window.backend.download(network.window.logprob).reshape(planes.shape[1:])

    def states(self) -> np.ndarray:
        """A row for each lane, with all that it carries to the next window."""
        window = self.network.window
        return np.hstack(
            [np.zeros((window.shape.lanes, 0)), *map(window.backend.download, window.state.values())]
        )

    def verify(self) -> None:
        """Check this model's kernels against the plain path, where the back end asks for that."""
        graph, window = self.network.graph, self.network.window
        shape = trial_shape(window.shape)

        def one_window(backend: Backend) -> dict[str, np.ndarray]:
            weights = Weights(backend, graph.tensors)
            weights.upload(trial_values(graph))
            trial = Evaluator(graph, weights, shape, bulk=window.bulk)
            logprobs = trial.logprobs(trial_planes(shape, graph.output.size))
            states = {name: backend.download(state) for name, state in trial.network.window.state.items()}
            return states | {"the log probability": logprobs}

        window.backend.verify((graph.configs, graph.output.size, shape, window.bulk), one_window)


def text_evaluator(
    graph: Graph, weights: Weights, shape: Shape, tokens: int, phase: Phase = Phase.TEST
) -> Evaluator:
    """A verified evaluator for a text of this many tokens."""
    evaluator = Evaluator(graph, weights, shape, phase, graph.is_bulk(tokens))
    evaluator.verify()
    return evaluator
