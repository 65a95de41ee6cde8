"""The peer: a language-model training step in PyTorch, in every mode that makes it faster.

A mode is a precision (float32, tf32, float16 or bfloat16), then any of "+compile" (the layers, except for
PyTorch's own recurrent ones, which cannot be compiled), "+compile-update" and "+graph" (one CUDA graph a
step). Float16 is spared its loss scaling, which favours the peer.

For a large vocabulary the embedding has sparse gradients, and the output is a sampled softmax or, with
"+adaptive", PyTorch's adaptive softmax. Its rows are updated by SparseAdam, or under "+compile-update" by a
compiled form of it. Neither decays or moves the rows that a batch leaves out, as rnnlm does. A CUDA
graph cannot follow the sizes of sparse gradients, so with "+graph" they are dense.
"""

import functools
import itertools
import warnings
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from peer_layers import Mixture, Mogrifier, Qrnn
from shapes import AWD, AWD_WEIGHT_DECAY, CLIP, LRATES, RANK, ROUNDS, Case
from torch import Tensor, nn

HALVES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class Model(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case = case
        self.embedding = nn.Embedding(case.vocabulary, case.embedding)
        kind = {
            "lstm": nn.LSTM,
            "gru": nn.GRU,
            "mogrifier": functools.partial(Mogrifier, rounds=ROUNDS, rank=RANK),
            "qrnn": functools.partial(Qrnn, kernel_size=1),
        }.get(case.cell, functools.partial(nn.RNN, nonlinearity=case.cell))
        if case.awd or case.cell in ("mogrifier", "qrnn"):
            sizes = itertools.pairwise((case.embedding, *case.hidden))
            self.stacks = nn.ModuleList(kind(x, size) for x, size in sizes)
        else:
            # One module for all the layers lets cuDNN overlap them.
            layers = len(case.hidden)
            self.stacks = nn.ModuleList(
                [kind(case.embedding, case.hidden[0], num_layers=layers, dropout=case.dropout * (layers > 1))]
            )
        if case.mixtures:
            self.output = Mixture(case.hidden[-1], case.embedding, case.vocabulary, case.mixtures)
        else:
            self.output = nn.Linear(case.hidden[-1], case.vocabulary)
        for weight in self.parameters():
            nn.init.uniform_(weight, -0.05, 0.05)
        if case.awd or case.mixtures:
            self.output.weight = self.embedding.weight

    def drop(self, x: Tensor) -> Tensor:
        if self.case.awd:
            return x * F.dropout(torch.ones_like(x[:1]), self.case.dropout)
        return F.dropout(x, self.case.dropout)

    def embed(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids)
        if self.case.awd:
            x = x * F.dropout(torch.ones_like(self.embedding.weight[:, :1]), AWD["word_dropout"])[ids]
        return self.drop(x)

    def recur(self, stack: nn.Module, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        if not isinstance(stack, nn.RNNBase):
            return stack(x, state)
        if self.case.awd:
            weights = [
                stack.weight_ih_l0,
                F.dropout(stack.weight_hh_l0, AWD["weight_dropout"]),
                stack.bias_ih_l0,
                stack.bias_hh_l0,
            ]
            x, *after = torch.lstm(x, state, weights, True, 1, 0.0, True, False, False)
            return x, after
        x, after = stack(x, tuple(state) if self.case.cell == "lstm" else state[0])
        return x, list(after) if self.case.cell == "lstm" else [after]

    def look_up(self, targets: Tensor) -> tuple[Tensor, ...]:
        return ()

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        dropped = self.drop(hidden)
        if self.case.mixtures:
            return -self.output(dropped, targets).mean()
        loss = F.cross_entropy(self.output(dropped).flatten(0, 1).float(), targets.flatten())
        if self.case.awd:
            loss = (
                loss
                + AWD["ar"] * dropped.pow(2).mean()
                + AWD["tar"] * (hidden[1:] - hidden[:-1]).pow(2).mean()
            )
        return loss


class LargeVocabularyModel(Model):
    def __init__(self, case: Case, adaptive: bool, sparse: bool) -> None:
        nn.Module.__init__(self)
        self.case, self.adaptive = case, adaptive
        self.embedding = nn.Embedding(case.vocabulary, case.embedding, sparse=sparse)
        self.stacks = nn.ModuleList([nn.LSTM(case.embedding, case.hidden[0])])
        self.input_norm = nn.LayerNorm(case.embedding)
        self.top = nn.Sequential(
            nn.Linear(case.hidden[0], case.embedding, False), nn.LayerNorm(case.embedding)
        )
        nn.init.uniform_(self.embedding.weight, -0.05, 0.05)
        if adaptive:
            cutoffs = [cutoff for cutoff in (2000, 10_000, 50_000) if cutoff < case.vocabulary]
            self.output = nn.AdaptiveLogSoftmaxWithLoss(case.embedding, case.vocabulary, cutoffs)
            return
        self.bias = nn.Embedding(case.vocabulary, 1, sparse=sparse)
        odds = torch.from_numpy(case.frequencies**0.75)
        self.register_buffer("cumulative", (odds / odds.sum()).cumsum(0)[:-1])
        self.register_buffer("corrections", -(odds * case.samples / odds.sum()).log().float())

    def embed(self, ids: Tensor) -> Tensor:
        return self.input_norm(self.embedding(ids))

    def look_up(self, targets: Tensor) -> tuple[Tensor, ...]:
        """The further arguments of `loss`. Sparse gradients cannot be compiled."""
        if self.adaptive:
            return ()
        samples = torch.searchsorted(self.cumulative, torch.rand(self.case.samples, device=targets.device))
        ids = torch.cat([samples, targets.flatten()])
        return samples, self.embedding(ids), self.bias(ids)[:, 0]

    def loss(self, hidden: Tensor, targets: Tensor, *looked_up: Tensor) -> Tensor:
        x, targets, count = self.top(hidden.flatten(0, 1)), targets.flatten(), self.case.samples
        if self.adaptive:
            # Its buffers take the input's type, which must be that of its products.
            return self.output(
                x.to(
                    torch.get_autocast_dtype(x.device.type)
                    if torch.is_autocast_enabled(x.device.type)
                    else x.dtype
                ),
                targets,
            ).loss
        samples, rows, biases = looked_up
        own = (x * rows[count:]).sum(1) + biases[count:]
        others = F.linear(x, rows[:count], biases[:count] + self.corrections[samples]).float()
        others = others.masked_fill(samples == targets[:, None], -1e30)
        return (torch.logaddexp(others.logsumexp(1), own) - own).mean()


def _adam_on_rows(
    weight: Tensor, mean: Tensor, power: Tensor, ids: Tensor, gradient: Tensor, scale: Tensor, rate: float
) -> None:
    gradient = gradient / scale
    mean[ids] = new_mean = mean[ids].lerp(gradient, 0.1)
    power[ids] = new_power = power[ids].lerp(gradient * gradient, 0.01)
    weight[ids] = weight[ids] - rate * new_mean / (new_power.sqrt() + 1e-8)


def _sparse_update(
    tables: list[Tensor],
    weights: list[Tensor],
    optimizer: torch.optim.Optimizer,
    lrate: float,
    compiled: bool,
) -> Callable[[], None]:
    sparse_adam = torch.optim.SparseAdam(tables, lrate)
    moments = [(torch.zeros_like(table), torch.zeros_like(table)) for table in tables] if compiled else []
    adam_on_rows = torch.compile(_adam_on_rows, dynamic=True) if compiled else None

    @torch.no_grad()
    def update() -> None:
        for table in tables:
            table.grad = table.grad.coalesce()
        gradients = [weight.grad for weight in weights] + [table.grad.values() for table in tables]
        optimizer.grad_scale = scale = (nn.utils.get_total_norm(gradients, foreach=True) / CLIP).clamp(min=1)
        optimizer.step()
        for index, table in enumerate(tables):
            if compiled:
                ids, rows = table.grad.indices()[0].clone(), table.grad.values().clone()
                adam_on_rows(table.data, *moments[index], ids, rows, scale, lrate)
            else:
                table.grad.values().div_(scale)
        if not compiled:
            sparse_adam.step()
        sparse_adam.zero_grad()

    return update


def trainer(case: Case, mode: str, ids: np.ndarray, device: str) -> Callable[[], None]:
    """Return a function that trains on the next window of `ids`, [time, sequence]."""
    warnings.filterwarnings("ignore", "RNN module weights are not part")
    precision, *extras = mode.split("+")
    torch.set_flush_denormal(True)
    adaptive, sparse = "adaptive" in extras, "graph" not in extras
    with torch.device(device):
        model = (LargeVocabularyModel(case, adaptive, sparse) if case.samples else Model(case)).to(device)
    text, decay, lrate = (
        torch.from_numpy(ids).long().to(device),
        AWD_WEIGHT_DECAY * case.awd,
        LRATES[case.optimizer],
    )
    tables = [module.weight for module in model.modules() if getattr(module, "sparse", False)]
    weights = [weight for weight in model.parameters() if not any(weight is table for table in tables)]
    if case.optimizer == "sgd":
        optimizer = torch.optim.SGD(weights, lrate, weight_decay=decay, fused=True)
    else:
        optimizer = torch.optim.AdamW(weights, lrate, fused=True, capturable="graph" in extras)

    def fused_update() -> None:
        # The fused optimisers divide by grad_scale, which saves clipping its own pass.
        norm = nn.utils.get_total_norm([weight.grad for weight in weights], foreach=True)
        optimizer.grad_scale = (norm / CLIP).clamp(min=1)
        optimizer.step()

    @torch.no_grad()
    def sgd_update(gradients: list[Tensor]) -> None:
        scale = (CLIP / torch.stack(torch._foreach_norm(gradients)).norm()).clamp(max=1)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.copy_(weight * (1 - lrate * decay) - lrate * scale * gradient)

    embed, drop, loss_of, update = model.embed, model.drop, model.loss, fused_update
    if "compile" in extras:
        loss_of = torch.compile(loss_of, dynamic=False)
        for stack in model.stacks:
            if isinstance(stack, Mogrifier):
                stack.step = torch.compile(stack.step, dynamic=False)
            elif isinstance(stack, Qrnn):
                stack.compile(dynamic=False)
        if case.awd:
            embed, drop = torch.compile(embed, dynamic=False), torch.compile(drop, dynamic=False)
    if tables:
        update = _sparse_update(tables, weights, optimizer, lrate, "compile-update" in extras)
    elif "compile-update" in extras:
        compiled = torch.compile(sgd_update, dynamic=False)
        update = lambda: compiled([weight.grad for weight in weights])  # noqa: E731

    window = text[: case.bptt + 1].clone()
    states = [
        [
            torch.zeros(stack.num_layers, case.batch_size, stack.hidden_size, device=device)
            for _ in range(1 + (case.cell == "lstm"))
        ]
        if isinstance(stack, nn.RNNBase)
        else [torch.zeros(case.batch_size, size, device=device) for size in stack.state_sizes]
        for stack in model.stacks
    ]

    def step() -> None:
        torch.backends.cuda.matmul.allow_tf32 = precision != "float32"
        optimizer.zero_grad()
        ends = []
        with torch.autocast(device, HALVES.get(precision), enabled=precision in HALVES, cache_enabled=False):
            x = embed(window[:-1])
            for index, (stack, state) in enumerate(zip(model.stacks, states, strict=True)):
                x, after = model.recur(stack, drop(x) if index else x, state)
                ends += after
            loss = loss_of(x, window[1:], *model.look_up(window[1:]))
        loss.backward()
        update()
        with torch.no_grad():
            torch._foreach_copy_(list(itertools.chain(*states)), ends)

    run = _captured(step) if "graph" in extras else step
    starts = itertools.cycle(range(0, len(text) - case.bptt - 1, case.bptt))

    def next_step() -> None:
        start = next(starts)
        window.copy_(text[start : start + case.bptt + 1])
        run()

    return next_step


def _captured(step: Callable[[], None]) -> Callable[[], None]:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        step()
    # The graph points into the model's memory, which `step` keeps alive.
    return lambda alive=step: graph.replay()
