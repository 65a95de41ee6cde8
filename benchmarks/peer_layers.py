"""The Mogrifier LSTM, the QRNN and the mixture of softmaxes in PyTorch, for the benchmark and the tests.

Parameters have the names and shapes of rnnlm's. Sequences are [time, batch, size].
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _add_parameters(module: nn.Module, **shapes: tuple[int, ...]) -> None:
    for name, shape in shapes.items():
        module.register_parameter(name, nn.Parameter(torch.empty(shape).uniform_(-0.05, 0.05)))


class Mogrifier(nn.Module):
    def __init__(self, x_size: int, size: int, rounds: int, rank: int, state_dropout: float = 0.0) -> None:
        super().__init__()
        self.rounds, self.state_dropout, self.state_sizes = rounds, state_dropout, (size, size)
        _add_parameters(self, weight_ih=(4 * size, x_size), weight_hh=(4 * size, size), bias=(4 * size,))
        for k in range(rounds):
            gated, read = (size, x_size) if k % 2 else (x_size, size)
            _add_parameters(
                self, **{f"down{k}": (rank, read), f"up{k}": (gated, rank), f"gate_bias{k}": (gated,)}
            )

    def step(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        for k in range(self.rounds):
            low = F.linear(x if k % 2 else h, getattr(self, f"down{k}"))
            gate = 2 * F.linear(low, getattr(self, f"up{k}"), getattr(self, f"gate_bias{k}")).sigmoid()
            x, h = (x, h * gate) if k % 2 else (x * gate, h)
        i, f, g, o = (F.linear(x, self.weight_ih, self.bias) + F.linear(h, self.weight_hh)).chunk(4, -1)
        f = f.sigmoid()
        c = f * c + torch.minimum(1 - f, i.sigmoid()) * g.tanh()
        return o.sigmoid() * c.tanh(), c

    def forward(self, xs: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        (h, c), outputs = state, []
        mask = F.dropout(torch.ones_like(h), self.state_dropout)
        for x in xs:
            h, c = self.step(x, h * mask, c)
            outputs.append(h)
        return torch.stack(outputs), [h, c]


class Qrnn(nn.Module):
    def __init__(self, x_size: int, size: int, kernel_size: int, weight_dropout: float = 0.0) -> None:
        super().__init__()
        self.weight_dropout, self.state_sizes = weight_dropout, (size, x_size)[:kernel_size]
        _add_parameters(self, weight=(3 * size, kernel_size * x_size), bias=(3 * size,))

    def forward(self, xs: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        c, *last = state
        read = torch.cat([xs, torch.cat([last[0][None], xs[:-1]])], -1) if last else xs
        z, f, o = F.linear(read, F.dropout(self.weight, self.weight_dropout), self.bias).chunk(3, -1)
        f, cells = f.sigmoid(), []
        for kept, added in zip(f.unbind(), ((1 - f) * z.tanh()).unbind(), strict=True):
            cells.append(c := torch.addcmul(added, kept, c))
        return o.sigmoid() * torch.stack(cells), [c, xs[-1]][: len(state)]


class Mixture(nn.Module):
    def __init__(self, x_size: int, width: int, words: int, mixtures: int) -> None:
        super().__init__()
        _add_parameters(self, weight=(words, width), bias=(words,), prior_weight=(mixtures, x_size))
        _add_parameters(self, latent_weight=(mixtures * width, x_size), latent_bias=(mixtures * width,))

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        """ln P of each target."""
        log_prior = F.linear(x, self.prior_weight).log_softmax(-1)
        latent = F.linear(x, self.latent_weight, self.latent_bias).tanh().reshape(-1, self.weight.shape[1])
        logits = F.linear(latent, self.weight, self.bias).to(self.bias.dtype)
        costs = F.cross_entropy(
            logits, targets.flatten().repeat_interleave(log_prior.shape[-1]), reduction="none"
        )
        return (log_prior - costs.view_as(log_prior)).logsumexp(-1)
