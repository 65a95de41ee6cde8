"""Choosing the keys that are not set, from the size of the text."""

import math
from typing import NamedTuple, get_args

from rnnlm.arithmetic import ceil_div
from rnnlm.config.keys import FIXED_DEFAULTS, Values
from rnnlm.config.schema import ElmanCellName, Unit


class TextSize(NamedTuple):
    tokens: int  # in a pass over the training text
    valid_tokens: int
    vocabulary: int
    unit: Unit
    unseen: int = 0  # entries of the vocabulary that the training text lacks


class _Recipe(NamedTuple):
    """Settings that suit a training text of this many tokens."""

    tokens: int
    embedding: float
    hidden: float
    dropout: float
    weight_dropout: float
    word_dropout: float
    batch_size: float
    lrate: float
    weight_decay: float
    passes: float


# A text between two rows gets values between theirs. The last row is extrapolated, not tuned.
_WORD_RECIPES = (
    _Recipe(50_000, 128, 256, 0.2, 0.25, 0.05, 16, 0.007, 0.2, 8),
    _Recipe(220_000, 256, 384, 0.4, 0.25, 0.1, 16, 0.004, 0.1, 12),
    _Recipe(1_000_000, 256, 512, 0.25, 0.25, 0.07, 32, 0.004, 0.1, 14),
    _Recipe(15_000_000, 256, 512, 0.05, 0.0, 0.0, 128, 0.004, 0.05, 7),
    _Recipe(1_000_000_000, 512, 2048, 0.0, 0.0, 0.0, 256, 0.0025, 0.01, 1),
)
_CHARACTER_RECIPES = (
    _Recipe(100_000, 64, 256, 0.15, 0.25, 0.0, 16, 0.005, 0.1, 20),
    _Recipe(1_000_000, 64, 512, 0.1, 0.2, 0.0, 32, 0.004, 0.05, 14),
    _Recipe(100_000_000, 128, 1024, 0.0, 0.0, 0.0, 128, 0.003, 0.03, 2),
    _Recipe(1_000_000_000, 128, 2048, 0.0, 0.0, 0.0, 256, 0.002, 0.01, 1),
)
_OVERFITTING_SIZES = range(100_000, 4_000_000)  # tokens
_AMPLE_TOKENS_PER_WORD = 64  # on average, over the text's different words
_MOST_RARITY = 3.0
_ADAPTING_LRATE = 0.001
_FEWEST_STEPS_IN_A_PASS = 32
_SHORTEST_EPOCH = 2_000_000  # tokens, where a pass is cut into several
_TRAINING_OVER_VALIDATION = 6  # in arithmetic, at least, where a pass is cut


def choose_defaults(settled: Values, text: TextSize) -> Values:
    """Values that go with the keys that are `settled`. They depend on neither the machine nor the clock."""
    if settled.get("train.optimizer") == "sgd":
        # Such configs follow papers, which say what they use.
        layers = settled.get("model.layers") or [{"type": settled.get("model.cell")}]
        elman = any(layer["type"] in get_args(ElmanCellName) for layer in layers)
        return {"train.lrate": 2.0 if elman else 20.0, "train.clip": 0.25, "train.weight_decay": 0.0}

    recipe = _interpolated(
        _CHARACTER_RECIPES if text.unit in ("char", "byte") else _WORD_RECIPES, text.tokens
    )
    if settled.get("train.init_from"):
        # A new model's rate wipes out what this one knows. At a lower one, a short text needs more passes.
        passes = max(recipe.passes, min(24, 1_000_000 / text.tokens))
        recipe = recipe._replace(lrate=min(recipe.lrate, _ADAPTING_LRATE), passes=passes)
    recipe = recipe._replace(weight_decay=recipe.weight_decay * _rarity(text))
    chosen = {} if settled.get("model.layers") else _model(recipe, text, settled)
    chosen |= _optimisation(recipe, text, chosen | settled)
    return chosen | _duration(recipe, text, FIXED_DEFAULTS | chosen | settled, settled)


def _overfits(text: TextSize) -> bool:
    """Whether overfitting limits the model, more than the number of steps does."""
    return text.unit not in ("char", "byte") and text.tokens in _OVERFITTING_SIZES


def _rarity(text: TextSize) -> float:
    """The factor on weight decay. Without it, a model learns the contexts of rare words by heart."""
    shortfall = _AMPLE_TOKENS_PER_WORD * (text.vocabulary - text.unseen) / text.tokens
    return min(_MOST_RARITY, max(1.0, math.sqrt(shortfall)))


def _model(recipe: _Recipe, text: TextSize, settled: Values) -> Values:
    samples = 1024 if text.vocabulary < 40_000 else 2048
    chosen: Values = {
        "model.embedding": _multiple(recipe.embedding, 32),
        "model.hidden": (_multiple(recipe.hidden, 64),),
        "model.layer_norm": not _overfits(text),
        "model.dropout": round(recipe.dropout, 2),
        "model.output": "sampled" if text.vocabulary > 2 * samples else "softmax",
        "model.samples": samples,
        "model.classes": math.isqrt(text.vocabulary),
    }
    # Whoever sets the dropout gets no other kinds unasked.
    if "model.dropout" not in settled:
        kind = "state" if settled.get("model.cell") == "mogrifier" else "weight"
        chosen[f"model.{kind}_dropout"] = round(recipe.weight_dropout, 2)
        chosen["model.word_dropout"] = round(recipe.word_dropout, 2)
    return chosen


def _optimisation(recipe: _Recipe, text: TextSize, values: Values) -> Values:
    usual_bptt = 64 if text.unit in ("char", "byte") else 32
    bptt = values.get("train.bptt", usual_bptt)
    most_sequences = max(values.get("train.workers", 1), text.tokens // (_FEWEST_STEPS_IN_A_PASS * bptt))
    batch_size = values.get("train.batch_size", min(_multiple(recipe.batch_size, 16), most_sequences))
    # A smaller batch than the recipe's has a noisier gradient, and a wider layer adds up more steps.
    batch_share = min(1.0, batch_size * bptt / (recipe.batch_size * usual_bptt))
    width_share = min(1.0, max(recipe.hidden, 512) / max(_hidden_sizes(values)))
    annealed = values.get("train.schedule") in ("linear", "decay")
    averaged_later = any(
        values.get(key) is not None for key in ("train.average_after", "train.average_patience")
    )
    return {
        "train.bptt": bptt,
        "train.batch_size": batch_size,
        "train.lrate": float(f"{recipe.lrate * math.sqrt(batch_share * width_share):.2g}"),
        "train.weight_decay": 0.0
        if values.get("train.optimizer") == "adam"
        else float(f"{recipe.weight_decay:.2g}"),
        "train.betas": (0.5, 0.999) if _overfits(text) else (0.9, 0.99),
        "train.warmup_steps": min(50, text.tokens // (4 * batch_size * bptt)),
        # The average stands in for a falling rate.
        "train.average_share": 0.0 if annealed or averaged_later else 0.2,
    }


def _duration(recipe: _Recipe, text: TextSize, values: Values, settled: Values) -> Values:
    """Keys that count epochs count passes, unless the user leaves all of them alone."""
    if "train.epochs" in settled:
        return {}
    counting = ("epoch_words", "patience", "average_after", "average_patience", "decay_after")
    epoch_words = values["train.epoch_words"]
    if values["train.schedule"] != "decay" and not any(f"train.{key}" in settled for key in counting):
        parts = text.tokens // max(
            _SHORTEST_EPOCH, _TRAINING_OVER_VALIDATION * _validation_cost(text, values)
        )
        epoch_words = ceil_div(text.tokens, parts) if parts > 1 else None
    return {
        "train.epoch_words": epoch_words,
        "train.epochs": max(1, round(recipe.passes * text.tokens / (epoch_words or text.tokens))),
        "train.patience": None if values["train.schedule"] == "linear" else 2,
    }


def _validation_cost(text: TextSize, values: Values) -> int:
    """In tokens of training that take as much arithmetic."""
    embedding, words = values["model.embedding"], text.vocabulary
    recurrent = sum(4 * size * (size + embedding) for size in _hidden_sizes(values))
    trained = {"sampled": values["model.samples"], "class": 2 * math.isqrt(words)}.get(
        values["model.output"], words
    )
    validated = trained if values["model.output"] == "class" else words
    return text.valid_tokens * (recurrent + embedding * validated) // (3 * (recurrent + embedding * trained))


def _hidden_sizes(values: Values) -> list[int]:
    if layers := values.get("model.layers"):
        return [layer.get("size") or 1 for layer in layers]
    hidden = values["model.hidden"]
    return [hidden] if isinstance(hidden, int) else list(hidden)


def _interpolated(recipes: tuple[_Recipe, ...], tokens: int) -> _Recipe:
    """Linearly in the logarithm of the text's size. The first and last recipes hold beyond their sizes."""
    above = next(
        (index for index in range(1, len(recipes)) if recipes[index].tokens >= tokens), len(recipes) - 1
    )
    low, high = recipes[above - 1 : above + 1]
    way = min(1.0, max(0.0, math.log(tokens / low.tokens) / math.log(high.tokens / low.tokens)))
    return _Recipe(tokens, *(a + way * (b - a) for a, b in zip(low[1:], high[1:], strict=True)))


def _multiple(size: float, step: int) -> int:
    return round(size / step) * step
