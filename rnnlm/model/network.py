"""Runs a graph's layers over a window of word ids."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rnnlm.backend.feed import Feed, Fields
from rnnlm.backend.program import Array
from rnnlm.model.feedforward import total
from rnnlm.model.graph import WORDS, Graph
from rnnlm.model.layer import Backward, Context, Layer, Phase, Shape
from rnnlm.model.parameters import Gradients, Weights, initial_values
from rnnlm.reader import Batch


class Network:
    """The buffers for windows of one shape. `forward` and `backward` add to the program being recorded.

    To run a window: `load` a batch, call `send`, run the program. Then `context.logprob` has the
    result, and `context.state` has moved on to the window's end.
    """

    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        phase: Phase,
        shape: Shape,
        gradients: Gradients | None = None,
        extra_fields: Fields | None = None,
        precompute_inputs: bool = False,
    ) -> None:
        self.graph = graph
        backend = weights.backend
        fields: Fields = {"batch": ((4 * shape.rows, 1), np.uint32), "key": ((1, 1), np.uint32)}
        self.feed = Feed(backend, fields | graph.output.fields(phase, backend.real) | (extra_fields or {}))
        self.batch = Batch(*self.feed.host["batch"].view(np.int32).reshape(4, shape.steps, shape.sequences))
        words, targets, keep, mask = self.feed.device["batch"].reshape(4, shape.rows, 1)
        self._backwards: list[tuple[Layer, Backward]] = []
        self.context = Context(
            backend,
            weights,
            gradients,
            phase,
            shape,
            fed=self.feed.device,
            words=words,
            targets=targets,
            keep=keep,
            mask=mask,
            logprob=backend.zeros(shape.rows, 1),
            precompute_inputs=precompute_inputs,
        )

    def load(self, batch: Batch) -> None:
        """Take this network's share of a batch."""
        shape = self.context.shape
        for own, field in zip(self.batch, batch, strict=True):
            own[...] = field[:, shape.first_sequence : shape.first_sequence + shape.sequences]

    def send(self) -> None:
        for table in self.context.input_tables:
            table.include(self.batch.inputs)
        self.feed.send()

    def draw(self, seed: int, step: int) -> None:
        """Set the random choices of a training step."""
        self.feed.host["key"][0, 0] = (seed * 0x9E3779B1 + step) & 0xFFFFFFFF
        if self.context.phase is Phase.TRAIN:
            self.graph.output.draw(self.feed.host, seed, step)

    def rows_used(self, batch: Batch) -> dict[str, np.ndarray]:
        """The distinct rows of each table that a training step on the batch uses, after `draw`."""
        used: dict[str, list[np.ndarray]] = {name: [] for name in self.graph.tables}
        for layer in self.graph.layers.values():
            if layer.table in used:
                used[layer.table].append(layer.rows_used(batch, self.feed.host))
        return {
            name: _distinct(np.concatenate(parts, axis=None, dtype=np.int32, casting="unsafe"))
            for name, parts in used.items()
        }

    def forward(self) -> None:
        """Record the targets' log probabilities."""
        self._backwards = [(layer, self._forward(layer)) for layer in self.graph.layers.values()]

    def backward(self) -> None:
        """Record the gradients of the loss, after `forward`."""
        context = self.context
        arriving: dict[str, list[Array]] = {name: [] for name in self.graph.layers}
        arriving[self.graph.output.name].append(None)
        for layer, backward in reversed(self._backwards):
            with context.backend.section(layer.name):
                d_output, *others = terms = arriving[layer.name]
                if others:
                    d_output = context.zeros(layer.size)
                    context.backend.map(total, d_output, *terms)
                for name, d_input in zip(layer.config.inputs, backward(d_output), strict=False):
                    arriving[name].append(d_input)
        assert context.gradients is not None
        context.gradients.finish()

    def record_body(self) -> Array:
        """Record every layer but the output, and return what the output reads."""
        *body, output = self.graph.layers.values()
        for layer in body:
            self._forward(layer)
        return self.context.values[output.config.inputs[0]]

    def record_distribution(self) -> Callable[[], np.ndarray]:
        """Every word's log probability. The result reads them, [N, V], after a run."""
        *body, _ = self.graph.layers.values()
        for layer in body:
            self._forward(layer)
        output = self.graph.output
        return output.distribution(self.context, self.context.values[output.config.inputs[0]])

    def _forward(self, layer: Layer) -> Backward:
        context = self.context
        inputs = [context.values[name] for name in layer.config.inputs if name != WORDS]
        with context.backend.section(layer.name):
            context.values[layer.name], backward = layer.forward(context, *inputs)
        return backward


def _distinct(ids: np.ndarray) -> np.ndarray:
    """Several times faster than np.unique, which hashes."""
    ids.sort()
    return ids[np.append(True, ids[1:] != ids[:-1])]


def trial_shape(shape: Shape) -> Shape:
    """A short window that takes the same kernels."""
    return Shape(min(shape.steps, 4), shape.sequences)


def trial_values(graph: Graph) -> dict[str, np.ndarray]:
    """Made-up weights. None is all zeros, against which any error would look large."""
    tensors = {name: replace(tensor, spread=tensor.spread or 0.1) for name, tensor in graph.tensors.items()}
    return initial_values(tensors, seed=0)


def trial_batch(shape: Shape, words: int) -> Batch:
    """A made-up batch, with some resets and padding."""
    random, size = np.random.default_rng(0), (2, shape.steps, shape.sequences)
    inputs, targets = random.integers(words, size=size, dtype=np.int32)
    keep, mask = (random.random(size) < 0.9).astype(np.int32)
    return Batch(inputs, targets, keep, mask)
