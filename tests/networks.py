"""Small models and batches, shared by the tests of layers and kernels."""

import numpy as np
from msgspec import convert

from rnnlm.backend.cpu.backend import CpuBackend
from rnnlm.config.schema import ModelSettings
from rnnlm.model.graph import Graph, layer_configs
from rnnlm.model.layer import Lexicon
from rnnlm.model.parameters import Weights, initial_values
from rnnlm.reader import Batch
from rnnlm.trainer import TrainStep
from rnnlm.training.state import TrainingState


def layer(name, kind, *inputs, **keys):
    return {"name": name, "type": kind, "inputs": inputs, **keys}


SMALL = {"embedding": 7, "hidden": [9], "dropout": 0.0, "tied": False}
MODELS = {
    "lstm": SMALL | {"hidden": [9, 6], "dropout": 0.3},
    "gru": SMALL | {"cell": "gru", "tied": True},
    "tanh": SMALL | {"cell": "tanh", "output": "class"},
    "relu": SMALL | {"cell": "relu", "output": "sampled", "samples": 11},
    "sigmoid": SMALL | {"cell": "sigmoid", "output": "class", "tied": True, "layer_norm": True},
    "sampled-tied": SMALL | {"output": "sampled", "samples": 8, "tied": True, "layer_norm": True},
    "awd": SMALL
    | {"hidden": [9, 7], "tied": True, "dropout": 0.25, "locked_dropout": True}
    | {"word_dropout": 0.2, "weight_dropout": 0.4, "ar": 2.0, "tar": 1.0},
    "mogrifier": SMALL
    | {
        "cell": "mogrifier",
        "hidden": [7, 7],
        "rounds": 2,
        "rank": 9,
        "state_dropout": 0.3,
        "sum_layers": True,
    }
    | {"dropout": 0.2},
    "qrnn-mixture": SMALL
    | {"cell": "qrnn", "hidden": [9, 6], "weight_dropout": 0.3, "tied": True}
    | {"output": "mixture", "mixtures": 3, "latent_dropout": 0.2},
    "graph": {
        "layers": [
            layer("a", "embedding", "words", size=5),
            layer("b", "embedding", "words", size=6),
            layer("rnn", "lstm", "a", size=6),
            layer("sum", "add", "rnn", "b"),
            layer("gate", "activation", "sum", function="sigmoid"),
            layer("gated", "multiply", "gate", "b"),
            layer("joined", "concat", "gated", "a", "rnn"),
            layer("mixed", "linear", "joined", size=4),
            layer("output", "softmax", "mixed", tied="b"),
        ]
    },
}


def make_graph(model, words=23):
    starts = np.array([0, 1, 3, words // 2, words], np.int32)
    return Graph(
        layer_configs(convert(model, ModelSettings)), Lexicon(1000 / np.arange(1, words + 1), starts)
    )


def make_weights(backend, graph, spread=0.5):
    weights = Weights(backend, graph.tensors)
    weights.upload(initial_values(graph.starting_tensors(spread), seed=3))
    return weights


def make_batch(shape, words, seed=0):
    """A batch with repeated words, resets and padding."""
    random = np.random.default_rng(seed)
    fields = (random.random((4, shape.steps, shape.all_sequences)) ** 2 * words).astype(np.int32)
    fields[2:] = random.random(fields[:2].shape) < 0.8
    return Batch(*fields)


def make_step(graph, weights, shape, rule, **settings):
    return TrainStep(TrainingState(graph, weights, shape, rule, **settings))


def train_briefly(backend, graph, shape, optimizer, lrate, steps=2, spread=0.5, clip=0.25):
    """Everything that a few steps change, as the change."""
    step = make_step(graph, make_weights(backend, graph, spread), shape, optimizer, clip=clip, averaging=True)
    before = step.state.snapshot()
    for number in range(steps):
        step(make_batch(shape, graph.output.size, number), lrate, 1.0)
    step.state.optimizer.catch_up_all()
    after = step.state.snapshot()
    after["logprob"] += after.pop("correction")
    return {name: value - before[name] for name, value in after.items()}


def assert_close(actual, expected, tolerance):
    for name, value in expected.items():
        error = np.linalg.norm(actual[name] - value) / max(np.linalg.norm(value), 1e-12)
        assert error <= tolerance, f"{name} is off by {error:.2g}"


PRODUCT_SIZES = [(1, 1, 1), (1, 33, 70), (7, 1, 5), (13, 19, 1), (20, 65, 131), (451, 1803, 17), (5, 9, 4711)]
PRODUCT_SIZES += [(81, 600, 161), (288, 30, 600)]  # the last fills every block of rows, at any width


def random_floats(rows, depth, columns):
    """Two operands, in float64, that float32 holds exactly."""
    random = np.random.default_rng(0)
    return (
        random.normal(size=size).astype(np.float32).astype(float)
        for size in ((rows, depth), (depth, columns))
    )


def every_product(backend, a, b):
    """Record 2 a @ b for each way that the operands can lie in memory: once as they are, and once packed."""
    results = {}
    for turned in np.ndindex(2, 2):
        stored = [
            backend.operand(backend.array(x.T if turn else x)) for x, turn in zip((a, b), turned, strict=True)
        ]
        left, right = (x.T if turn else x for x, turn in zip(stored, turned, strict=True))
        results[turned] = backend.array(np.ones((len(a), b.shape[1])))
        backend.matmul(results[turned], left, right)
        backend.matmul(results[turned], left, backend.pack(right), accumulate=True)
    return results


def products_on(backend, a, b):
    """a @ b in each of those ways, stacked."""
    with backend.record() as program:
        results = every_product(backend, a, b)
    program.run()
    return np.stack([*results.values()]).astype(np.float64) / 2


def assert_only_its_row_is_spoilt(backend, bad):
    a, b = np.ones((5, 40)), np.ones((40, 20))
    a[1, 7], a[2] = bad, 0
    results = products_on(backend, a, b)
    assert not np.isfinite(results[:, 1]).any()
    expected = np.tile([[40], [0], [40]], (4, 1, 20))
    np.testing.assert_allclose(results[:, [0, 2, 3]], expected, rtol=1e-3, atol=1e-20)


def open_cpu(precision, threads=3):
    """It uses its threads on small arrays too."""
    backend = CpuBackend(precision, threads)
    backend.grain = 1
    return backend
