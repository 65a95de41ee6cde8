"""Runs a network over batches, for the log probabilities of their targets."""

import functools
from collections.abc import Callable

import numpy as np

from rnnlm.backend.formula import same
from rnnlm.backend.plain import Backend
from rnnlm.evaluation.perplexity import Passage
from rnnlm.model.graph import Graph
from rnnlm.model.layer import Phase, Shape
from rnnlm.model.network import Network, trial_batch, trial_shape, trial_values
from rnnlm.model.parameters import Weights
from rnnlm.reader import Batch

PADDING = -1


class Scores:
    """What a network makes of each token of a passage. `features` are its output layer's input, if wanted."""

    def __init__(self, passage: Passage, feature_size: int = 0) -> None:
        self.passage, self.tokens = passage, len(passage.targets)
        self.logprobs = np.empty(self.tokens, np.float32)
        self.features = np.empty((self.tokens, feature_size), np.float32)


class Evaluator:
    """Scores batches of one shape under fixed weights, carrying the state from each to the next."""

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
        network.send()
        self.program.run()
        return network.context.backend.download(network.context.logprob).reshape(batch.targets.shape)

    def begin(self, scores: Scores) -> None:
        """Called before a passage's first batch."""

    def finish(self, scores: Scores) -> None:
        """Called after its last."""

    def score_into(self, scores: Scores, positions: np.ndarray) -> None:
        """Run the batch whose places, [T, B], hold these positions of the passage, or else PADDING."""
        used = positions != PADDING
        batch = Batch(*(field[positions] * used for field in scores.passage))
        scores.logprobs[positions[used]] = self.logprobs(batch)[used]
        if scores.features.size:
            scores.features[positions[used]] = self._read_features()[used.ravel()]

    @functools.cached_property
    def _read_features(self) -> Callable[[], np.ndarray]:
        context, output = self.network.context, self.network.graph.output
        features = context.zeros(output.input_sizes[0])
        with context.backend.record() as widening:  # they may be held in 16 bits
            context.backend.map(same, features, context.values[output.config.inputs[0]])

        def read() -> np.ndarray:
            widening.run()
            return context.backend.download(features)

        return read

    def states(self) -> np.ndarray:
        """A row for each sequence, with all that it carries to the next batch."""
        context = self.network.context
        return np.hstack(
            [np.zeros((context.shape.sequences, 0)), *map(context.backend.download, context.state.values())]
        )

    def set_states(self, rows: np.ndarray) -> None:
        """The reverse of `states`. One row stands for all."""
        context = self.network.context
        for state in context.state.values():
            own, rows = np.hsplit(rows, [state.shape[1]])
            context.backend.upload(state, np.broadcast_to(own, state.shape))

    def verify(self) -> None:
        """Check this model's kernels against the plain path, where the back end asks for that."""
        graph, context = self.network.graph, self.network.context
        shape = trial_shape(context.shape)

        def one_batch(backend: Backend) -> dict[str, np.ndarray]:
            weights = Weights(backend, graph.tensors)
            weights.upload(trial_values(graph))
            trial = Evaluator(graph, weights, shape, precompute_inputs=context.precompute_inputs)
            logprobs = trial.logprobs(trial_batch(shape, graph.output.size))
            states = {name: backend.download(state) for name, state in trial.network.context.state.items()}
            return states | {"the log probability": logprobs}

        context.backend.verify(
            (graph.configs, graph.output.size, shape, context.precompute_inputs), one_batch
        )


def consecutive(starts: np.ndarray, ends: np.ndarray | int, first_step: int, steps: int) -> np.ndarray:
    """The positions, [steps, B], of sequences that each run from a start to an end."""
    positions = starts + np.arange(first_step, first_step + steps)[:, None]
    return np.where(positions < ends, positions, PADDING)
