"""The hand-written backward passes, against finite differences in float64 and against PyTorch."""

import numpy as np
import pytest
import torch
from networks import MODELS, SMALL, make_batch, make_graph, make_step, make_weights
from torch import nn

from rnnlm.backend.plain import Backend
from rnnlm.evaluation.evaluator import Evaluator
from rnnlm.model.layer import Phase, Shape
from rnnlm.model.network import Network
from rnnlm.model.parameters import Gradients
from rnnlm.reader import Batch
from rnnlm.training.optimizers import Adam, AdamW, Sgd

SHAPE, WORDS = Shape(5, 3), 23


def sampled_logprob(network, tensors, batch):
    """What a sampled softmax trains on: the target against the samples, each weighted by 1 / its chance."""
    output = network.graph.output
    logits = (
        network.context.values[output.config.inputs[0]] @ tensors[output.names[0]].T
        + tensors[output.names[1]]
    )
    samples, targets = network.feed.host["samples"].T, batch.targets.reshape(-1, 1)
    own = np.take_along_axis(logits, targets, axis=1)
    others = np.exp(logits[:, samples[0]]) / output.chances[samples] * (samples != targets)
    return own - np.log(np.exp(own) + others.sum(axis=1, keepdims=True))


def penalties(network, batch):
    total = 0.0
    for layer in network.graph.layers.values():
        if layer.config.type == "penalty":
            x = network.context.values[layer.name].reshape(SHAPE.steps, SHAPE.sequences, -1)
            counted, joined = batch.mask[:, :, None], (batch.mask * batch.keep)[1:, :, None]
            total += layer.config.ar * np.mean(counted * x**2) + layer.config.tar * np.mean(
                joined * np.diff(x, axis=0) ** 2
            )
    return total


@pytest.mark.parametrize("logits_per_chunk", [2**20, 100])
@pytest.mark.parametrize("name", MODELS)
def test_gradients_match_finite_differences(name, logits_per_chunk):
    backend, graph, random = Backend("float64"), make_graph(MODELS[name]), np.random.default_rng(1)
    backend.logits_per_chunk = logits_per_chunk
    weights, gradients, batch = (
        make_weights(backend, graph),
        Gradients(backend, graph.tensors),
        make_batch(SHAPE, WORDS),
    )
    network = Network(graph, weights, Phase.TRAIN, SHAPE, gradients)
    with backend.record() as program:
        network.forward()
        network.backward()
    network.load(batch)
    network.draw(seed=1, step=2)
    states = {name: random.normal(size=state.shape) for name, state in network.context.state.items()}

    def loss(tensors):
        weights.upload(tensors)
        for name, state in states.items():
            network.context.state[name][...] = state
        program.run()
        sampling = graph.output.config.type == "sampled"
        logprob = sampled_logprob(network, tensors, batch) if sampling else network.context.logprob
        return -np.mean(logprob.ravel() * batch.mask.ravel()) + penalties(network, batch)

    start = weights.download()
    loss(start)
    for name, gradient in gradients.download().items():
        direction = 1e-6 * random.normal(size=gradient.shape)
        up, down = (loss(start | {name: start[name] + sign * direction}) for sign in (1, -1))
        assert np.sum(gradient * direction) == pytest.approx((up - down) / 2, rel=1e-5, abs=1e-14), name
        assert gradient.any(), name


class TorchModel(nn.Module):
    def __init__(self, cell, tensors):
        super().__init__()
        kind = {"lstm": nn.LSTM, "gru": nn.GRU}.get(cell, lambda *sizes: nn.RNN(*sizes, nonlinearity=cell))
        self.embedding, self.rnn, self.output = nn.Embedding(WORDS, 7), kind(7, 9), nn.Linear(9, WORDS)
        self.double()
        self.tensors = {name: weight for name, weight in self.named_parameters() if "rnn" not in name}
        for ours, theirs in {
            "weight_ih": "weight_ih",
            "weight_hh": "weight_hh",
            "bias": "bias_ih",
            "bias_hh": "bias_hh",
        }.items():
            self.tensors[f"rnn0.{ours}"] = getattr(self.rnn, f"{theirs}_l0")
        if cell != "gru":
            self.tensors.pop("rnn0.bias_hh").requires_grad_(False).zero_()
        for name, weight in self.tensors.items():
            weight.data.copy_(torch.from_numpy(tensors[name]))
        self.state = [torch.zeros(1, SHAPE.sequences, 9).double()] * (2 if cell == "lstm" else 1)

    def forward(self, batch):
        batch, outputs = Batch(*torch.from_numpy(np.array(batch)).long()), []
        state = [part.detach() for part in self.state]
        for x, keep in zip(self.embedding(batch.inputs), batch.keep, strict=True):
            state = [part * keep[:, None] for part in state]
            output, state = self.rnn(x[None], tuple(state) if len(state) == 2 else state[0])
            state = list(state) if isinstance(state, tuple) else [state]
            outputs.append(output)
        self.state = state
        logprob = self.output(torch.cat(outputs)).log_softmax(-1).gather(2, batch.targets[:, :, None])
        return -(logprob[:, :, 0] * batch.mask).mean()


OPTIMIZERS = {
    "sgd": (Sgd(), lambda matrices, vectors: torch.optim.SGD(matrices + vectors, 0.1)),
    "momentum": (
        Sgd(0.9, 0.01),
        lambda matrices, vectors: torch.optim.SGD(matrices + vectors, 0.1, 0.9, weight_decay=0.01),
    ),
    "adam": (
        Adam((0.0, 0.95), 0.2),
        lambda matrices, vectors: torch.optim.Adam(
            [{"params": matrices}, {"params": vectors, "weight_decay": 0}], 0.1, (0.0, 0.95), weight_decay=0.2
        ),
    ),
    "adamw": (
        AdamW((0.8, 0.95), 0.2),
        lambda matrices, vectors: torch.optim.AdamW(
            [{"params": matrices}, {"params": vectors, "weight_decay": 0}], 0.1, (0.8, 0.95), weight_decay=0.2
        ),
    ),
}


@pytest.mark.parametrize("clip", [0.0, 0.1, 100.0])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh", "relu"])
def test_training_matches_pytorch(cell, optimizer, clip):
    graph = make_graph(SMALL | {"cell": cell})
    weights = make_weights(Backend("float64"), graph)
    model = TorchModel(cell, weights.download())
    train_step = make_step(graph, weights, SHAPE, OPTIMIZERS[optimizer][0], clip=clip)
    theirs = OPTIMIZERS[optimizer][1](*([w for w in model.tensors.values() if w.ndim == n] for n in (2, 1)))
    # A row that catches up on the steps that it missed treats AdamW's epsilon a little differently.
    tolerance = 1e-5 if optimizer == "adamw" else 1e-10
    for step in range(3):
        batch = make_batch(SHAPE, WORDS, step)
        theirs.zero_grad()
        loss = model(batch)
        loss.backward()
        train_step.state.loss.reset()
        train_step(batch, 0.1)
        assert -train_step.state.loss.mean_logprob() * batch.tokens / SHAPE.rows == pytest.approx(
            loss.item(), rel=tolerance
        )
        for name, gradient in train_step.state.optimizer.gradients.download().items():
            np.testing.assert_allclose(gradient, model.tensors[name].grad, atol=tolerance, err_msg=name)
        nn.utils.clip_grad_norm_(model.tensors.values(), clip or np.inf)
        theirs.step()
    train_step.state.optimizer.catch_up_all()
    for name, weight in weights.download().items():
        np.testing.assert_allclose(weight, model.tensors[name].detach(), atol=100 * tolerance, err_msg=name)


@pytest.mark.parametrize("name", MODELS)
def test_scores_come_from_a_normalised_distribution(name):
    backend, graph, batch = Backend("float64"), make_graph(MODELS[name]), make_batch(SHAPE, WORDS)
    weights = make_weights(backend, graph)
    network = Network(graph, weights, Phase.TEST, SHAPE)
    with backend.record() as program:
        read = network.record_distribution()
    network.load(batch)
    program.run()
    distribution = read()
    np.testing.assert_allclose(np.exp(distribution).sum(axis=1), 1)
    chosen = np.take_along_axis(distribution, batch.targets.reshape(-1, 1), axis=1)
    np.testing.assert_allclose(Evaluator(graph, weights, SHAPE).logprobs(batch).ravel(), chosen.ravel())
