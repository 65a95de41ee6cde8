"""How far a run has come."""

from msgspec import Struct, field


class EpochResult(Struct, frozen=True):
    """A line of metrics.jsonl. `train_seconds` is the training pass, and `seconds` adds validation."""

    epoch: int
    lrate: float
    train_ppl: float
    val_ppl: float
    train_tokens: int
    val_tokens: int
    train_seconds: float
    seconds: float


class Progress(Struct):
    history: list[EpochResult] = field(default_factory=list)
    # The reader's place. Passes and epochs differ only under train.epoch_words.
    pass_number: int = 1
    pass_batches: int = 0
    # Of the epoch under way.
    tokens: int = 0
    train_seconds: float = 0.0

    @property
    def epoch(self) -> int:
        """The epoch under way, from 1."""
        return len(self.history) + 1

    def close_epoch(self, result: EpochResult) -> None:
        self.history.append(result)
        self.tokens, self.train_seconds = 0, 0.0
