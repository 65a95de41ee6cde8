"""How far a run has come."""

from msgspec import Struct, field


class EpochResult(Struct, frozen=True, omit_defaults=True):
    """A line of metrics.jsonl. `train_seconds` is the training pass, and `seconds` adds validation."""

    epoch: int
    lrate: float
    train_ppl: float
    val_ppl: float
    train_tokens: int
    val_tokens: int
    train_seconds: float
    seconds: float
    # For units other than words.
    val_ppl_word: float | None = None
    val_bits_per_character: float | None = None


class Progress(Struct):
    history: list[EpochResult] = field(default_factory=list)
    # The reader's position. Passes and epochs differ only under train.epoch_words.
    pass_number: int = 1
    pass_batches: int = 0
    # Of the epoch under way.
    tokens: int = 0
    train_seconds: float = 0.0

    @property
    def epoch(self) -> int:
        """The epoch under way, from 1."""
        return len(self.history) + 1
