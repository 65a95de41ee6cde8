"""Every key of a run, with its type and its range.

A `Config` holds what the user set. A `ResolvedConfig` has a value for every key: see resolve.py. The defaults
written here are the fixed ones, which hold wherever defaults.py chooses nothing. They are also what a stored
run means by a key that it lacks, so a new key's default must be the behaviour without it.
"""

from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import UNSET, Meta, Struct, defstruct, field, structs

from rnnlm.precision import Precision

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Natural = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
NonNegative = Annotated[float, Meta(ge=0, le=1e30)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
Share = Annotated[float, Meta(ge=0, le=1)]

Mode = Literal["sentence", "stream"]
BlankLines = Literal["skip", "keep"]
Unit = Literal["word", "char", "sentencepiece", "byte"]
GatedCellName = Literal["lstm", "gru", "mogrifier", "qrnn"]
ElmanCellName = Literal["tanh", "relu", "sigmoid"]
CellName = Literal[GatedCellName, ElmanCellName]
OutputName = Literal["softmax", "class", "sampled", "mixture"]
PlainLayerName = Literal[
    "embedding", "linear", "dropout", "activation", "concat", "add", "multiply", "layer_norm", "penalty"
]


class Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class DataConfig(Table, frozen=True, kw_only=True):
    dir: str = "."
    train: str | tuple[str, ...]
    valid: str
    test: str | None = None
    vocab: str | None = None
    vocab_size: Annotated[int, Meta(ge=2)] | None = None
    min_count: Count = 1
    class_file: str | None = None
    unit: Unit = "word"
    mode: Mode = "sentence"
    blank_lines: BlankLines = "skip"
    ids: bool | None = None
    weights: tuple[Positive, ...] | None = None


class LayerConfig(Table, frozen=True, kw_only=True, omit_defaults=True):
    """One node of the layer graph. Each type takes only some of the optional keys."""

    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]+\Z")]
    type: Literal[PlainLayerName, CellName, OutputName]
    inputs: tuple[str, ...]
    size: Count | None = None
    proj_size: Count | None = None
    rounds: Annotated[int, Meta(ge=0, le=100)] = 5
    rank: Count = 64
    kernel_size: Literal[1, 2] = 1
    function: ElmanCellName | None = None
    bias: bool = True
    rate: Fraction | None = None
    locked: bool = False
    word_dropout: Fraction = 0.0
    weight_dropout: Fraction = 0.0
    state_dropout: Fraction = 0.0
    ar: NonNegative = 0.0
    tar: NonNegative = 0.0
    tied: str | bool = False
    classes: Count = 50
    samples: Count = 512
    mixtures: Annotated[int, Meta(ge=2, le=1000)] = 15
    latent_dropout: Fraction = 0.0

    def __post_init__(self) -> None:
        # msgspec omits a default only if it is the very same object, and equal graphs must encode alike.
        for key in structs.fields(self):
            if getattr(self, key.name) == key.default:
                structs.force_setattr(self, key.name, key.default)


class ModelSettings(Table, frozen=True, kw_only=True):
    cell: CellName = "lstm"
    embedding: Count = 256
    hidden: Count | Annotated[tuple[Count, ...], Meta(min_length=1)] = (512,)
    proj_size: Count | None = None
    rounds: Annotated[int, Meta(ge=0, le=100)] = 5
    rank: Count = 64
    dropout: Fraction = 0.3
    input_dropout: Fraction | None = None
    output_dropout: Fraction | None = None
    locked_dropout: bool = False
    word_dropout: Fraction = 0.0
    weight_dropout: Fraction = 0.0
    state_dropout: Fraction = 0.0
    ar: NonNegative = 0.0
    tar: NonNegative = 0.0
    sum_layers: bool = False
    layer_norm: bool = False
    tied: bool = True
    output: OutputName = "softmax"
    classes: Count = 50
    samples: Count = 512
    mixtures: Annotated[int, Meta(ge=2, le=1000)] = 15
    latent_dropout: Fraction = 0.0
    init_range: Positive | None = None
    layers: tuple[LayerConfig, ...] | None = None


class TrainSettings(Table, frozen=True, kw_only=True):
    epochs: Count = 15
    batch_size: Count = 32
    bptt: Count = 32
    optimizer: Literal["sgd", "adamw", "adam"] = "adamw"
    lrate: NonNegative = 0.003
    clip: NonNegative = 0.5
    weight_decay: NonNegative = 0.1
    momentum: Fraction = 0.0
    betas: tuple[Fraction, Fraction] = (0.9, 0.99)
    schedule: Literal["halve", "decay", "linear", "constant"] = "halve"
    decay: Annotated[float, Meta(gt=0, le=1)] = 0.5
    decay_after: Natural = 1
    decay_share: Annotated[float, Meta(gt=0, le=1)] = 0.7
    warmup_steps: Natural = 0
    average_share: Share = 0.0
    average_after: Natural | None = None
    average_patience: Count | None = None
    reset_rate: Share = 0.01
    shuffle: bool = True
    epoch_words: Annotated[int, Meta(ge=1)] | None = None
    patience: Count | None = None
    init_from: str | None = None
    keep_epochs: bool = False
    log_words: Annotated[int, Meta(ge=1)] = 100_000
    checkpoint_seconds: NonNegative = 600.0
    max_seconds: Positive | None = None
    workers: Count = 1


def _with_keys_unset(name: str, settings: type[Table]) -> type[Struct]:
    keys = [(key.name, key.type, UNSET) for key in structs.fields(settings)]
    return defstruct(name, keys, bases=(Table,), module=__name__, frozen=True, kw_only=True)


# The same keys as the user gives them: one that is left out is UNSET.
if TYPE_CHECKING:
    ModelConfig = ModelSettings
    TrainConfig = TrainSettings
else:
    ModelConfig = _with_keys_unset("ModelConfig", ModelSettings)
    TrainConfig = _with_keys_unset("TrainConfig", TrainSettings)


class _TopLevel(Table, frozen=True, kw_only=True):
    seed: Natural = 1
    device: Annotated[str, Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)\Z")] = "auto"
    precision: Precision = "auto"
    threads: Count | None = None
    out: str
    data: DataConfig


class Config(_TopLevel, frozen=True, kw_only=True):
    model: ModelConfig = field(default_factory=ModelConfig)
    train: TrainConfig = field(default_factory=TrainConfig)


class ResolvedConfig(_TopLevel, frozen=True, kw_only=True):
    model: ModelSettings
    train: TrainSettings
