"""The peer: scoring, evaluating and sampling with an LSTM in PyTorch, in every way that makes it faster.

Each function of a Peer yields (the way's name, a function that does the job). In bfloat16 the whole model is
cast once, state included, which is faster and less exact than rnnlm's bfloat16.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rnnlm.model.file import SavedModel

Ways = Iterator[tuple[str, Callable[[], float]]]


def _target_logprobs(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    return -F.cross_entropy(F.linear(hidden, weight, bias), targets, reduction="none").float()


def _fusable_logprobs(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    logits = (hidden @ weight.T).float() + bias
    return logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(1)


HEADS = {"eager": _target_logprobs, "compile": torch.compile(_fusable_logprobs, dynamic=True)}


class Peer:
    def __init__(self, path: Path, device: str, precision: str) -> None:
        torch.set_grad_enabled(False)
        torch.backends.cudnn.allow_tf32 = False
        saved = SavedModel.read(path)
        self.device, self.words, self.eos = device, saved.vocabulary.words, saved.vocabulary.eos
        self.ids, self.unk = {word: number for number, word in enumerate(self.words)}, saved.vocabulary.unk
        kind = {"device": device, "dtype": getattr(torch, precision)}
        self.w = w = {name: torch.tensor(tensor, **kind) for name, tensor in saved.tensors.items()}
        layers = sum(name.endswith("weight_hh") for name in w)
        self.lstm = nn.LSTM(
            w["embedding.weight"].shape[1], w["output.weight"].shape[1], layers, **kind
        ).eval()
        for layer, (weight_ih, weight_hh, bias_ih, bias_hh) in enumerate(self.lstm.all_weights):
            weight_ih.copy_(w[f"rnn{layer}.weight_ih"])
            weight_hh.copy_(w[f"rnn{layer}.weight_hh"])
            bias_ih.copy_(w[f"rnn{layer}.bias"])
            bias_hh.zero_()

    def encode(self, line: str) -> list[int]:
        return [*map(self.ids.get, line.split(), itertools.repeat(self.unk)), self.eos]

    def predict(self, head: Callable[..., Tensor], hidden: Tensor, targets: Tensor) -> Tensor:
        return head(hidden, self.w["output.weight"], self.w["output.bias"], targets)

    def score(self, lines: list[str], head: Callable[..., Tensor], batch_tokens: int) -> float:
        """Sorted by length and padded for the LSTM. No padding reaches the output layer."""
        sentences = [*map(self.encode, lines)]
        order = sorted(range(len(sentences)), key=lambda number: -len(sentences[number]))
        scores, first = torch.zeros(len(lines), device=self.device), 0
        while first < len(order):
            longest = len(sentences[order[first]])
            batch = order[first : first + max(1, batch_tokens // longest)]
            first += len(batch)
            ids = np.full((1 + longest, len(batch)), -1)
            ids[0] = self.eos
            for sequence, number in enumerate(batch):
                ids[1 : 1 + len(sentences[number]), sequence] = sentences[number]
            counted = np.flatnonzero(ids[1:] >= 0)
            inputs, targets, rows, owners = (
                torch.from_numpy(array).to(self.device)
                for array in (
                    ids[:-1].clip(0),
                    ids[1:].ravel()[counted],
                    counted,
                    np.take(batch, counted % len(batch)),
                )
            )
            hidden, _ = self.lstm(self.w["embedding.weight"][inputs])
            scores.index_add_(0, owners, self.predict(head, hidden.flatten(0, 1)[rows], targets))
        return math.fsum(scores.tolist())

    def stream(self, lines: list[str], head: Callable[..., Tensor], window: int) -> float:
        ids = torch.tensor([self.eos, *itertools.chain(*map(self.encode, lines))], device=self.device)
        state, total = None, torch.zeros((), dtype=torch.float64, device=self.device)
        for inputs, targets in zip(ids[:-1].split(window), ids[1:].split(window), strict=True):
            hidden, state = self.lstm(self.w["embedding.weight"][inputs][:, None], state)
            total += self.predict(head, hidden[:, 0], targets).sum()
        return total.item()

    def _fused_step(self, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        x, after = self.lstm(x, tuple(state))
        return x, list(after)

    def _cell_step(self, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        after = []
        for layer, weights in enumerate(self.lstm.all_weights):
            x, c = torch.lstm_cell(x, state[2 * layer : 2 * layer + 2], *weights)
            after += x, c
        return x, after

    def _draw(
        self, recur: Callable, word: Tensor, state: list[Tensor], point: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        x, state = recur(F.embedding(word, self.w["embedding.weight"]), state)
        logits = torch.addmv(self.w["output.bias"], self.w["output.weight"], x[0])
        # Many times faster than torch.multinomial.
        running = logits.float().softmax(0).cumsum(0)
        return torch.searchsorted(running, point * running[-1]), state

    def sample(self, tokens: int, draw: Callable, zeros: list[Tensor]) -> float:
        """Draws whole sentences until there are enough tokens, and returns their number."""
        torch.manual_seed(0)
        drawn = 0
        while drawn < tokens:
            word, state, sentence = torch.tensor([self.eos], device=self.device), zeros, []
            while sentence[-1:] != [self.words[self.eos]]:
                word, state = draw(word, state, torch.rand(1, device=self.device))
                sentence.append(self.words[word.item()])
            drawn += len(sentence)
        return drawn

    def scoring_ways(self, lines: list[str], stream: bool) -> Ways:
        sizes = (256, 1024, 4096) if self.device == "cpu" else (4096, 32768)
        for (name, head), size in itertools.product(HEADS.items(), sizes):
            yield (
                f"{name}, {size} tokens",
                functools.partial(self.stream if stream else self.score, lines, head, size),
            )

    def sampling_ways(self, tokens: int) -> Ways:
        layers, zeros = self.lstm.num_layers, self.w["output.weight"].new_zeros
        fused = [zeros(layers, self.lstm.hidden_size) for _ in range(2)]
        apart = [zeros(1, self.lstm.hidden_size) for _ in range(2 * layers)]
        cells = functools.partial(self._draw, self._cell_step)
        for name, draw, state in (
            ("nn.LSTM", functools.partial(self._draw, self._fused_step), fused),
            ("cells", cells, apart),
            ("cells, compile", torch.compile(cells), apart),
        ):
            yield name, functools.partial(self.sample, tokens, draw, state)
