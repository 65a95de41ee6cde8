"""Runs a graph's layers over a window of word ids."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rnnlm.backend.feed import Feed, Fields
from rnnlm.backend.program import Array
from rnnlm.corpus.reader import INPUTS, KEEP, MASK, TARGETS
from rnnlm.model.feedforward import total
from rnnlm.model.graph import WORDS, Graph
from rnnlm.model.layer import Backward, Layer, Phase, Shape, Window
from rnnlm.model.parameters import Gradients, Weights, initial_values


class Network:
    """The buffers for windows of one shape. Its `record_` methods add to the program being recorded.

    To run a window: fill `planes`, call `feed.send()`, run the program. Then `window.logprob` has the
    result, and `window.state` has moved on to the window's end.
    """

    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        phase: Phase,
        shape: Shape,
        gradients: Gradients | None = None,
        extra_fields: Fields | None = None,
        bulk: bool = False,
    ) -> None:
        self.graph = graph
        backend = weights.backend
        fields: Fields = {"planes": ((4 * shape.rows, 1), np.uint32), "key": ((1, 1), np.uint32)}
        self.feed = Feed(backend, fields | graph.output.fields(phase, backend.real) | (extra_fields or {}))
        self.planes = self.feed.host["planes"].view(np.int32).reshape(4, shape.steps, shape.lanes)
        planes = self.feed.device["planes"].reshape(4, shape.rows, 1)
        self.window = Window(
            backend,
            weights,
            gradients,
            phase,
            shape,
            fed=self.feed.device,
            words=planes[INPUTS],
            targets=planes[TARGETS],
            keep=planes[KEEP],
            mask=planes[MASK],
            logprob=backend.zeros(shape.rows, 1),
            bulk=bulk,
        )

    def draw(self, seed: int, step: int) -> None:
        """Set the random choices of a training step."""
        self.feed.host["key"][0, 0] = (seed * 0x9E3779B1 + step) & 0xFFFFFFFF
        if self.window.phase is Phase.TRAIN:
            self.graph.output.draw(self.feed.host, seed, step)

    def record_loss(self) -> None:
        """The targets' log probabilities, and the loss's gradients if the network has room for them."""
        window = self.window
        backwards = [(layer, self._forward(layer)) for layer in self.graph.layers.values()]
        if window.gradients is None:
            return
        arriving: dict[str, list[Array]] = {name: [] for name in self.graph.layers}
        arriving[self.graph.output.name].append(None)
        for layer, backward in reversed(backwards):
            with window.backend.section(layer.name):
                d_output, *others = terms = arriving[layer.name]
                if others:
                    d_output = window.zeros(layer.size)
                    window.backend.map(total, d_output, *terms)
                for name, d_input in zip(layer.config.inputs, backward(d_output), strict=False):
                    arriving[name].append(d_input)

    def record_distribution(self) -> Callable[[], np.ndarray]:
        """Every word's log probability. The result reads them, [N, V], after a run."""
        *body, _ = self.graph.layers.values()
        for layer in body:
            self._forward(layer)
        output = self.graph.output
        return output.distribution(self.window, self.window.values[output.config.inputs[0]])

    def _forward(self, layer: Layer) -> Backward:
        window = self.window
        inputs = [window.values[name] for name in layer.config.inputs if name != WORDS]
        with window.backend.section(layer.name):
            window.values[layer.name], backward = layer.forward(window, *inputs)
        return backward


def trial_shape(shape: Shape) -> Shape:
    """A short window that takes the same kernels."""
    return Shape(min(shape.steps, 4), shape.lanes)


def trial_values(graph: Graph) -> dict[str, np.ndarray]:
    """Made-up weights. None is all zeros, against which any error would look large."""
    tensors = {name: replace(tensor, spread=tensor.spread or 0.1) for name, tensor in graph.tensors.items()}
    return initial_values(tensors, seed=0)


def trial_planes(shape: Shape, words: int) -> np.ndarray:
    """A made-up batch, with some resets and padding."""
    random = np.random.default_rng(0)
    planes = random.integers(words, size=(4, shape.steps, shape.lanes), dtype=np.int32)
    planes[[KEEP, MASK]] = random.random((2, shape.steps, shape.lanes)) < 0.9
    return planes
