"""The Mogrifier LSTM, the QRNN and the mixture of softmaxes, against PyTorch and through a run."""

import numpy as np
import pytest
import torch
from networks import SMALL, make_batch, make_graph, make_step, make_weights
from runs import Project

import rnnlm
from benchmarks import peer_layers
from rnnlm.backend.plain import Backend
from rnnlm.errors import InputError, Stopped
from rnnlm.model.layer import Shape
from rnnlm.training.optimizers import Sgd

SHAPE, WORDS = Shape(5, 3), 23
CELLS = {
    "mogrifier": lambda x_size, first: peer_layers.Mogrifier(x_size, 9, rounds=5, rank=3),
    "qrnn": lambda x_size, first: peer_layers.Qrnn(x_size, 9, kernel_size=1 + first),
}


@pytest.mark.parametrize("cell", CELLS)
def test_scores_and_gradients_match_pytorch(cell):
    keys = {"cell": cell, "hidden": [9, 9], "rank": 3, "sum_layers": True, "output": "mixture", "mixtures": 4}
    graph = make_graph(SMALL | keys)
    weights = make_weights(Backend("float64"), graph)
    layers = {"rnn0": CELLS[cell](7, True), "rnn1": CELLS[cell](9, False)}
    model = torch.nn.ModuleDict(
        layers | {"embedding": torch.nn.Embedding(WORDS, 7), "output": peer_layers.Mixture(9, 9, WORDS, 4)}
    ).double()
    model.load_state_dict({name: torch.from_numpy(value) for name, value in weights.download().items()})
    states = {
        name: [torch.zeros(3, size).double() for size in layer.state_sizes] for name, layer in layers.items()
    }
    step = make_step(graph, weights, SHAPE, Sgd())
    for number in range(2):
        batch = make_batch(SHAPE, WORDS, number)
        batch.keep.fill(1)
        inputs, targets, _, mask = torch.from_numpy(np.array(batch)).long()
        x, total = model["embedding"](inputs), 0
        for name, layer in layers.items():
            x, states[name] = layer(x, [part.detach() for part in states[name]])
            total = total + x
        logprob = model["output"](total, targets)
        model.zero_grad()
        (-logprob * mask).mean().backward()
        step(batch, 0.0)
        np.testing.assert_allclose(step.state.network.context.logprob.ravel(), logprob.detach().ravel())
        for name, gradient in step.state.optimizer.gradients.download().items():
            np.testing.assert_allclose(gradient, model.get_parameter(name).grad, atol=1e-12, err_msg=name)


@pytest.mark.parametrize(
    "keys",
    [
        (
            "model.cell=mogrifier",
            "model.rank=4",
            "model.state_dropout=0.1",
            "train.optimizer=adam",
            "train.weight_decay=1e-5",
        ),
        ("model.cell=qrnn", "model.weight_dropout=0.1", "model.output=mixture", "model.mixtures=3"),
    ],
)
def test_a_run_learns_continues_exactly_and_can_be_adapted(tmp_path, keys):
    project = Project(tmp_path)
    results = project.train("unbroken", *keys)
    assert results[-1].val_ppl < 0.6 * results[0].train_ppl
    with pytest.raises(Stopped):
        project.train("broken", *keys, "train.max_seconds=1e-9")
    project.train("broken", *keys)
    project.assert_same_run("broken", "unbroken")
    source = f"train.init_from={tmp_path / 'unbroken'}"
    assert project.train("adapted", source, "train.lrate=0")[0].val_ppl == pytest.approx(results[-1].val_ppl)
    model, lines = (
        rnnlm.load(tmp_path / "unbroken", device="cpu"),
        (tmp_path / "valid.txt").read_text().splitlines(),
    )
    assert sum(model.score(lines)) == pytest.approx(model.perplexity(lines).logprob, rel=1e-5)
    assert model.perplexity(lines, temperature=1.5).ppl > model.perplexity(lines).ppl


def test_keys_of_another_cell_are_refused():
    with pytest.raises(InputError, match="lstm takes no 'state_dropout'"):
        make_graph(SMALL | {"state_dropout": 0.1})
