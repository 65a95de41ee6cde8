"""Update rules. Each is one formula over (weight, gradient, its moments, the step's settings)."""

from rnnlm.backend.formula import Formula, Value, sqrt
from rnnlm.config.schema import TrainConfig

ADAM_EPSILON = 1e-8


class Optimizer:
    rule: Formula  # (weight, gradient, *moments, weight decay, *settings) -> (weight, *moments)
    moments = 0
    weight_decay = 0.0
    decays_vectors = True  # biases and gains

    @property
    def sparse(self) -> bool:
        """Whether a weight moves by just -rate * gradient, so that untouched rows can be passed over."""
        return False

    def settings(self, step: int, lrate: float) -> tuple[float, ...]:
        """The rule's last arguments for a step, counted from 1. The first is the rate."""
        return (lrate,)


def _sgd(weight: Value, gradient: Value, decay: Value, rate: Value) -> tuple[Value, ...]:
    return (weight - rate * (gradient + decay * weight),)


def _momentum(
    weight: Value, gradient: Value, velocity: Value, decay: Value, rate: Value, kept: Value
) -> tuple[Value, ...]:
    velocity = kept * velocity + (gradient + decay * weight)
    return weight - rate * velocity, velocity


class Sgd(Optimizer):
    def __init__(self, momentum: float = 0.0, weight_decay: float = 0.0) -> None:
        self.momentum, self.weight_decay = momentum, weight_decay
        self.rule, self.moments = (_momentum, 1) if momentum else (_sgd, 0)

    @property
    def sparse(self) -> bool:
        return not self.momentum and not self.weight_decay

    def settings(self, step: int, lrate: float) -> tuple[float, ...]:
        return (lrate, self.momentum) if self.momentum else (lrate,)


def _adamw(
    weight: Value, gradient: Value, mean: Value, power: Value, decay: Value, *settings: Value
) -> tuple[Value, ...]:
    rate, mean_share, power_share, stride, power_scale = settings
    mean = mean + mean_share * (gradient - mean)
    power = power + power_share * (gradient * gradient - power)
    return (
        weight - rate * decay * weight - stride * mean / (sqrt(power * power_scale) + ADAM_EPSILON),
        mean,
        power,
    )


class AdamW(Optimizer):
    moments = 2
    decays_vectors = False

    def __init__(self, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0.0) -> None:
        self.betas, self.weight_decay = betas, weight_decay
        self.rule = _adamw

    def settings(self, step: int, lrate: float) -> tuple[float, ...]:
        first, second = self.betas
        return lrate, 1 - first, 1 - second, lrate / (1 - first**step), 1 / (1 - second**step)


def build_optimizer(train: TrainConfig) -> Optimizer:
    decay = train.weight_decay or 0.0
    return AdamW(train.betas, decay) if train.optimizer == "adamw" else Sgd(train.momentum, decay)
