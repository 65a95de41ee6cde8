"""Updating only the rows that a batch uses, against updating every row at every step."""

import numpy as np
import pytest
from networks import SMALL, assert_close, make_batch, make_graph, make_step, make_weights

from rnnlm.backend.plain import Backend
from rnnlm.model.layer import Shape
from rnnlm.model.network import Network
from rnnlm.training import loss, optimizers, sparse
from rnnlm.training.optimizers import AdamW, Sgd

WORDS, SHAPE = 200, Shape(3, 2)
OUTPUTS = {
    "softmax": {},
    "sampled": {"output": "sampled", "samples": 6},
    "sampled-tied": {"output": "sampled", "samples": 6, "tied": True},
    "class": {"output": "class"},
    "class-tied": {"output": "class", "tied": True},
}
RULES = {
    "sgd": (Sgd(), 0.5, 1e-9),
    "momentum": (Sgd(0.8, 0.05), 0.2, 1e-9),
    "adamw": (AdamW(weight_decay=0.3), 0.01, 2e-3),  # exact but for epsilon
}


def changes(graph, rule, lrate):
    step = make_step(
        graph,
        make_weights(Backend("float64"), graph),
        SHAPE,
        rule,
        clip=0.3,
        averaging=True,
        epoch_tokens=10**6,
    )
    before = step.state.optimizer.snapshot()
    for number in range(30):
        step(make_batch(SHAPE, WORDS, number), lrate * (1 - number / 40), 0.3 * (number > 3))
    step.state.optimizer.catch_up_all()
    return {name: value - before[name] for name, value in step.state.optimizer.snapshot().items()}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("output", OUTPUTS)
def test_rows_end_where_dense_updates_would_take_them(output, rule, monkeypatch):
    for module in (sparse, optimizers):
        monkeypatch.setattr(module, "MOST_MISSED_STEPS", 17)
    graph, (rule, lrate, tolerance) = make_graph(SMALL | OUTPUTS[output], WORDS), RULES[rule]
    by_rows = changes(graph, rule, lrate)
    monkeypatch.setattr(graph, "most_rows_used", lambda tokens: dict.fromkeys(graph.tables, WORDS))
    monkeypatch.setattr(Network, "rows_used", lambda *_: dict.fromkeys(graph.tables, np.arange(WORDS)))
    assert_close(by_rows, changes(graph, rule, lrate), tolerance)


def test_a_step_touches_and_exchanges_only_its_own_rows():
    sizes = []
    for words in (10_000, 100_000):
        graph = make_graph(SMALL | OUTPUTS["sampled-tied"], words)
        weights = make_weights(Backend(), graph)
        step = make_step(graph, weights, SHAPE, AdamW(weight_decay=0.1), averaging=True)
        step(make_batch(SHAPE, words, 0), 0.01, 0.1)
        before = weights.download()["embedding.weight"]
        step(make_batch(SHAPE, words, 1), 0.01, 0.1)
        sizes.append((weights.download()["embedding.weight"] != before).any(axis=1).sum())
        assert step.state.optimizer.gradients.blocks()[1].size == sizes[-1] * SMALL["embedding"]
    assert max(sizes) <= 2 * SHAPE.rows + 6


def test_the_full_softmax_corrects_the_sampled_training_figure(monkeypatch):
    shape, figures = Shape(16, 16), {}
    monkeypatch.setattr(loss, "EXACT_TOKENS", 128)
    for output in ("softmax", "sampled"):
        graph = make_graph(SMALL | {"output": output, "samples": 6}, WORDS)
        step = make_step(graph, make_weights(Backend(), graph, 1.0), shape, Sgd())
        for number in range(200):
            step(make_batch(shape, WORDS, number), 0.0)
        figures[output] = step.state.loss.mean_logprob()
    sums = step.state.loss.snapshot()
    uncorrected = sums["logprob"].sum() / sums["loss_counts"][0]
    assert abs(figures["sampled"] - figures["softmax"]) < 0.01 < 0.05 < uncorrected - figures["softmax"]
