"""The peer: scoring, evaluating and sampling with an LSTM in PyTorch and onnxruntime, in every fast way.

Each function of a Peer yields (the way's name, a function that does the job). In bfloat16 the whole model is
cast once, state included, which is faster and less exact than rnnlm's bfloat16.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rnnlm.formats.onnx import export_onnx
from rnnlm.model.file import SavedModel

Ways = Iterator[tuple[str, Callable[[], float]]]


def _target_logprobs(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    return -F.cross_entropy(F.linear(hidden, weight, bias), targets, reduction="none").float()


def _fusable_logprobs(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    logits = (hidden @ weight.T).float() + bias
    return logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(1)


def _pick(logits: Tensor, point: Tensor) -> Tensor:
    """Many times faster than torch.multinomial."""
    running = logits.float().softmax(0).cumsum(0)
    return torch.searchsorted(running, point * running[-1])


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
        self.path, self.precision, self.output = path, precision, saved.graph.output.config.type
        if self.output == "class":
            self.class_of = torch.tensor(saved.graph.output.class_of, device=device)
            self.spans = [slice(*ends) for ends in itertools.pairwise(saved.graph.output.starts.tolist())]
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
        w, weight, bias = self.w, self.w["output.weight"], self.w["output.bias"]
        if self.output == "mixture":
            log_prior, latent = self._mixture(hidden)
            logprobs = head(latent, weight, bias, targets.repeat_interleave(log_prior.shape[1]))
            return (log_prior + logprobs.view_as(log_prior)).logsumexp(1)
        if self.output == "softmax":
            return head(hidden, weight, bias, targets)
        classes = self.class_of[targets]
        logprobs = head(hidden, w["output.class_weight"], w["output.class_bias"], classes)
        order, counts = classes.argsort(), classes.bincount().tolist()
        groups = zip(hidden[order].split(counts), targets[order].split(counts), self.spans, strict=False)
        within = [
            _target_logprobs(x, weight[span], bias[span], own - span.start)
            for x, own, span in groups
            if len(x)
        ]
        return logprobs.index_add_(0, order, torch.cat(within))

    def _mixture(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        latent = F.linear(hidden, self.w["output.latent_weight"], self.w["output.latent_bias"]).tanh()
        log_prior = F.linear(hidden, self.w["output.prior_weight"]).float().log_softmax(1)
        return log_prior, latent.view(-1, self.w["output.weight"].shape[1])

    def _batches(self, lines: list[str], batch_tokens: int) -> Iterator[tuple[list[int], np.ndarray]]:
        """Lines of like length: their numbers, and their ids after a start, [time, line], padded with -1."""
        sentences = [*map(self.encode, lines)]
        order, first = sorted(range(len(sentences)), key=lambda number: -len(sentences[number])), 0
        while first < len(order):
            longest = len(sentences[order[first]])
            batch = order[first : first + max(1, batch_tokens // longest)]
            first += len(batch)
            ids = np.full((1 + longest, len(batch)), -1)
            ids[0] = self.eos
            for sequence, number in enumerate(batch):
                ids[1 : 1 + len(sentences[number]), sequence] = sentences[number]
            yield batch, ids

    def score(self, lines: list[str], head: Callable[..., Tensor], batch_tokens: int) -> float:
        """No padding reaches the output layer."""
        scores = torch.zeros(len(lines), device=self.device)
        for batch, ids in self._batches(lines, batch_tokens):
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
        self, recur: Callable, word: Tensor, state: list[Tensor], points: Tensor
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """A word, or else its class, with the new state and what the output read."""
        x, state = recur(F.embedding(word, self.w["embedding.weight"]), state)
        if self.output == "mixture":
            log_prior, latent = self._mixture(x)
            x = latent[_pick(log_prior[0], points[1:])]
        prefix = "output.class_" if self.output == "class" else "output."
        logits = torch.addmv(self.w[f"{prefix}bias"], self.w[f"{prefix}weight"], x[0])
        return _pick(logits, points[:1]), state, x[0]

    def sample(self, tokens: int, draw: Callable, zeros: list[Tensor]) -> float:
        """Draws whole sentences until there are enough tokens, and returns their number."""
        torch.manual_seed(0)
        drawn = 0
        while drawn < tokens:
            word, state, sentence = torch.tensor([self.eos], device=self.device), zeros, []
            while sentence[-1:] != [self.words[self.eos]]:
                points = torch.rand(2, device=self.device)
                word, state, x = draw(word, state, points)
                if self.output == "class":
                    span = self.spans[word.item()]
                    logits = torch.addmv(self.w["output.bias"][span], self.w["output.weight"][span], x)
                    word = span.start + _pick(logits, points[1:])
                sentence.append(self.words[word.item()])
            drawn += len(sentence)
        return drawn

    @functools.cached_property
    def _onnx(self) -> onnxruntime.InferenceSession | None:
        """On rnnlm's export. It has no bfloat16 on a CPU."""
        if (self.device, self.precision) != ("cpu", "float32"):
            return None
        if not (exported := self.path.with_suffix(".onnx")).exists():
            export_onnx(self.path, exported)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        return onnxruntime.InferenceSession(exported, options)

    def _run_onnx(self, ids: np.ndarray, state: list[np.ndarray] | None) -> list[np.ndarray]:
        """ln P of every word, and then the new state."""
        ports = self._onnx.get_inputs()
        state = state or [np.zeros((ids.shape[1], port.shape[1]), np.float32) for port in ports[1:]]
        return self._onnx.run(None, {port.name: x for port, x in zip(ports, [ids, *state], strict=True)})

    def score_by_onnx(self, lines: list[str], stream: bool, size: int) -> float:
        batches = (ids for _, ids in self._batches(lines, size))
        if stream:
            text = np.array([self.eos, *itertools.chain(*map(self.encode, lines))])[:, None]
            batches = (text[first : first + size + 1] for first in range(0, len(text) - 1, size))
        total, state = 0.0, None
        for ids in batches:
            logprobs, *state = self._run_onnx(ids[:-1].clip(0), state if stream else None)
            total += np.take_along_axis(logprobs, ids[1:, :, None], 2)[ids[1:] >= 0].sum(dtype=np.float64)
        return total

    def sample_by_onnx(self, tokens: int) -> float:
        word, state, points = self.eos, None, np.random.default_rng(0).random(tokens, np.float32)
        for point in points:
            logprobs, *state = self._run_onnx(np.array([[word]]), None if word == self.eos else state)
            running = np.exp(logprobs[0, 0]).cumsum()
            word = running.searchsorted(point * running[-1])
        return tokens

    def scoring_ways(self, lines: list[str], stream: bool) -> Ways:
        in_cache = self.device == "cpu" and self.output != "class"
        sizes = (256, 1024, 4096) if in_cache else (4096, 32768, 131072)
        if self._onnx:
            for size in (64, 512):
                yield (
                    f"onnxruntime, {size} tokens",
                    functools.partial(self.score_by_onnx, lines, stream, size),
                )
        for (name, head), size in itertools.product(HEADS.items(), sizes):
            yield (
                f"{name}, {size} tokens",
                functools.partial(self.stream if stream else self.score, lines, head, size),
            )

    def sampling_ways(self, tokens: int) -> Ways:
        if self._onnx:
            yield "onnxruntime", functools.partial(self.sample_by_onnx, tokens)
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
