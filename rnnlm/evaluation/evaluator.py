"""Log probabilities under weights that stay as they are."""

import numpy as np

from rnnlm.backend.plain import Backend
from rnnlm.model.graph import Graph
from rnnlm.model.layer import Phase, Shape
from rnnlm.model.network import Network, trial_batch, trial_shape, trial_values
from rnnlm.model.parameters import Weights
from rnnlm.reader import Batch


class Evaluator:
    """Scores windows of one shape, carrying the state from each to the next."""

    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        shape: Shape,
        phase: Phase = Phase.TEST,
        precompute_inputs: bool = False,
    ) -> None:
        self.network = Network(graph, weights, phase, shape, precompute_inputs=precompute_inputs)
        with weights.backend.record() as self.program:
            self.network.forward()

    def logprobs(self, batch: Batch) -> np.ndarray:
        """ln P of each target, [T, B]. Under padding it means nothing."""
        network = self.network
        network.load(batch)
        network.feed.send()
        self.program.run()
        return network.context.backend.download(network.context.logprob).reshape(batch.targets.shape)

    def states(self) -> np.ndarray:
        """A row for each sequence, with all that it carries to the next window."""
        context = self.network.context
        return np.hstack(
            [np.zeros((context.shape.sequences, 0)), *map(context.backend.download, context.state.values())]
        )

    def verify(self) -> None:
        """Check this model's kernels against the plain path, where the back end asks for that."""
        graph, context = self.network.graph, self.network.context
        shape = trial_shape(context.shape)

        def one_window(backend: Backend) -> dict[str, np.ndarray]:
            weights = Weights(backend, graph.tensors)
            weights.upload(trial_values(graph))
            trial = Evaluator(graph, weights, shape, precompute_inputs=context.precompute_inputs)
            logprobs = trial.logprobs(trial_batch(shape, graph.output.size))
            states = {name: backend.download(state) for name, state in trial.network.context.state.items()}
            return states | {"the log probability": logprobs}

        context.backend.verify(
            (graph.configs, graph.output.size, shape, context.precompute_inputs), one_window
        )


def text_evaluator(
    graph: Graph, weights: Weights, shape: Shape, tokens: int, phase: Phase = Phase.TEST
) -> Evaluator:
    """A verified evaluator for a text of this many tokens."""
    evaluator = Evaluator(graph, weights, shape, phase, graph.repays_precomputing(tokens))
    evaluator.verify()
    return evaluator
