"""The LSTM with a projection, a cell that records its own steps, against PyTorch's."""

import numpy as np
import pytest
import torch
from networks import SMALL, assert_close, make_batch, make_graph, make_weights
from torch import nn

from rnnlm.backend.cpu.backend import CpuBackend
from rnnlm.backend.plain import Backend
from rnnlm.errors import InputError
from rnnlm.model.layer import Phase, Shape
from rnnlm.model.network import Network
from rnnlm.model.parameters import Gradients

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

GRAPH, SHAPE = make_graph(SMALL | {"proj_size": 5}), Shape(4, 7)
BATCHES = [make_batch(SHAPE, 23, seed) for seed in range(2)]


def ours(backend, learning):
    """The second window's log probabilities and gradients."""
    gradients = Gradients(backend, GRAPH.tensors) if learning else None
    network = Network(GRAPH, make_weights(backend, GRAPH), Phase.TEST, SHAPE, gradients)
    with backend.record() as program:
        network.forward()
        if learning:
            network.backward()
    for batch in BATCHES:
        network.load(batch)
        network.feed.send()
        program.run()
    results = {"logprob": backend.download(network.context.logprob).ravel()}
    return results | gradients.download() if learning else results


def pytorchs():
    values = make_weights(Backend("float64"), GRAPH).download()
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in values.items()}
    lstm = nn.LSTM(7, 9, proj_size=5).double()
    own = {f"weight_{kind}_l0": tensors[f"rnn0.weight_{kind}"] for kind in ("ih", "hh", "hr")}
    assert all(weight.shape == getattr(lstm, name).shape for name, weight in own.items())
    own |= {"bias_ih_l0": tensors["rnn0.bias"], "bias_hh_l0": torch.zeros(36).double()}
    state = [torch.zeros(1, SHAPE.sequences, size).double() for size in (5, 9)]
    for inputs, targets, keeps, mask in torch.tensor(np.array(BATCHES)).long():
        outputs, state = [], [part.detach() for part in state]
        for x, keep in zip(tensors["embedding.weight"][inputs], keeps, strict=True):
            arguments = x[None], tuple(part * keep[:, None] for part in state)
            output, state = torch.func.functional_call(lstm, own, arguments)
            outputs.append(output)
        logits = torch.cat(outputs) @ tensors["output.weight"].T + tensors["output.bias"]
        logprob = logits.log_softmax(-1).gather(2, targets[:, :, None])[:, :, 0]
        loss = -(logprob * mask).mean()
    loss.backward()
    return {"logprob": logprob.detach().numpy().ravel()} | {
        name: x.grad.numpy() for name, x in tensors.items()
    }


def assert_matches_pytorch(backend, tolerance):
    expected = pytorchs()
    assert_close(ours(backend, learning=True), expected, tolerance)
    assert_close(ours(backend, learning=False), {"logprob": expected["logprob"]}, tolerance)


def test_the_plain_back_end():
    assert_matches_pytorch(Backend("float64"), 1e-10)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
def test_the_tuned_back_ends(open_tuned, precision, tolerance):
    assert_matches_pytorch(open_tuned(precision), tolerance)


def test_threads_with_sequences_of_their_own():
    backend = CpuBackend("float32", threads=3)
    backend.sequences_for_a_thread = 2
    assert_matches_pytorch(backend, 1e-5)


def test_other_cells_have_no_projection():
    with pytest.raises(InputError, match="proj_size is for lstm cells"):
        make_graph(SMALL | {"cell": "gru", "proj_size": 5})
