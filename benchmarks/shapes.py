"""The models and batches that the training benchmark times."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Case:
    embedding: int
    hidden: tuple[int, ...]
    bptt: int
    dropout: float = 0.0
    batch_size: int = 20
    awd: bool = False  # tied, with AWD-LSTM's locked, word and weight dropout, penalties and weight decay
    cell: str = "lstm"
    vocabulary: int = 10_000
    optimizer: str = "sgd"
    # A tied, layer-normed model with a sampled softmax, on made-up text whose words follow Zipf's law.
    samples: int = 0
    mixtures: int = 0  # of softmaxes, tied to the embedding

    @property
    def tokens(self) -> int:
        return self.bptt * self.batch_size

    @property
    def flops_per_token(self) -> int:
        gates = {"lstm": 4, "gru": 3}.get(self.cell, 1)
        inputs = (self.embedding, *self.hidden[:-1])
        recurrent = sum(gates * size * (size + x) for x, size in zip(inputs, self.hidden, strict=True))
        if self.cell == "qrnn":
            recurrent = sum(3 * size * x for x, size in zip(inputs, self.hidden, strict=True))
        if self.cell == "mogrifier":
            recurrent += ROUNDS * RANK * (sum(inputs) + sum(self.hidden))
        if self.mixtures:
            return 6 * (recurrent + self.mixtures * self.embedding * (self.hidden[-1] + self.vocabulary))
        if self.samples:
            return 6 * (recurrent + self.embedding * (self.hidden[-1] + self.samples))
        return 6 * (recurrent + self.hidden[-1] * self.vocabulary)

    @property
    def frequencies(self) -> np.ndarray:
        odds = 1 / np.arange(1, self.vocabulary + 1)
        return odds / odds.sum()


def _sampled(words: int) -> Case:
    return Case(256, (512,), 32, batch_size=128, vocabulary=words, optimizer="adamw", samples=2048)


CASES = {
    "small": Case(200, (200, 200), 20),
    "medium": Case(650, (650, 650), 35, 0.5),
    "large": Case(1500, (1500, 1500), 35, 0.65),
    "awd": Case(400, (1150, 1150, 400), 70, 0.4, awd=True),
    # Where cuDNN is strongest. Its own persistent kernel takes one float16 layer with round sizes.
    "batch-128": Case(650, (650, 650), 35, 0.5, batch_size=128),
    "hidden-1024": Case(1024, (1024,), 35, 0.5, batch_size=32),
    "mogrifier": Case(650, (650, 650), 35, 0.5, batch_size=32, cell="mogrifier"),
    "qrnn": Case(400, (800, 800, 800), 70, 0.3, cell="qrnn"),
    "mixture": Case(280, (620,), 35, 0.3, mixtures=5),
    # Real vocabularies: 100 English novels have 86,000 words, and 100 Polish ones 314,000.
    **{f"sampled-{thousands}k": _sampled(1000 * thousands) for thousands in (10, 86, 314, 400)},
    # Other sizes. No kernel has a special case for them, but block sizes were compared on some.
    "odd": Case(123, (331,), 27, 0.2, batch_size=13, vocabulary=7001),
    "batch-1": Case(128, (256,), 50, batch_size=1),
    "batch-256": Case(96, (160,), 16, 0.1, batch_size=256, vocabulary=3000),
    "characters": Case(32, (500,), 100, 0.1, batch_size=48, vocabulary=50),
    "86k-words": Case(256, (256,), 20, vocabulary=86_000),
    "250k-words": Case(256, (256,), 20, vocabulary=250_000),
    "gru-adamw": Case(300, (300, 300), 30, 0.3, batch_size=32, cell="gru", optimizer="adamw"),
    "tanh": Case(200, (400,), 20, batch_size=32, cell="tanh"),
    # Nothing was tuned on these.
    "wide": Case(421, (877,), 11, 0.25, batch_size=57, vocabulary=20_011),
    "relu": Case(77, (155, 155), 25, 0.1, batch_size=7, cell="relu", vocabulary=4000),
    # For trying the scripts.
    "tiny": Case(7, (9,), 4, batch_size=3, vocabulary=23, optimizer="adamw", samples=8),
}

ZIPF_EPOCH_TOKENS = 15_000_000  # sets how often rnnlm checks its sampled loss against the exact one
ROUNDS, RANK = 5, 64  # the Mogrifier's
CLIP = 0.25
LRATES = {"sgd": 1.0, "adamw": 0.001}
AWD = {"word_dropout": 0.1, "weight_dropout": 0.5, "ar": 2.0, "tar": 1.0}
AWD_WEIGHT_DECAY = 1.2e-6
