"""The recurrent cells. A new one is a forward formula, its derivative, and its name in config/schema.py."""

from collections.abc import Callable

from rnnlm.backend.formula import Value, sigmoid, tanh, where
from rnnlm.backend.recurrence import Cell, Values


def _lstm_forward(from_input: Values, from_h: Values, state: Values) -> tuple[Values, Values]:
    i, f, g, o = (x + h for x, h in zip(from_input, from_h, strict=True))
    i, f, g, o = sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)
    c = f * state[1] + i * g
    squashed = tanh(c)
    return (o * squashed, c), (i, f, g, o, state[1], squashed)


def _lstm_backward(saved: Values, d_state: Values) -> tuple[Values, Values]:
    i, f, g, o, c_before, squashed = saved
    d_h, d_c = d_state
    d_c = d_c + d_h * (o * (1 - squashed * squashed))
    d_i, d_f = d_c * (g * i * (1 - i)), d_c * (c_before * f * (1 - f))
    d_g, d_o = d_c * (i * (1 - g * g)), d_h * (squashed * o * (1 - o))
    return (d_i, d_f, d_g, d_o), (0.0, d_c * f)


def _gru_forward(from_input: Values, from_h: Values, state: Values) -> tuple[Values, Values]:
    r, z = sigmoid(from_input[0] + from_h[0]), sigmoid(from_input[1] + from_h[1])
    n = tanh(from_input[2] + r * from_h[2])
    gap = state[0] - n
    return (n + z * gap,), (r, z, n, from_h[2], gap)


def _gru_backward(saved: Values, d_state: Values) -> tuple[Values, Values]:
    r, z, n, n_from_h, gap = saved
    (d_h,) = d_state
    d_n = d_h * (1 - z) * (1 - n * n)
    d_r, d_z = d_n * n_from_h * r * (1 - r), d_h * gap * z * (1 - z)
    return (d_r, d_z, d_n, d_r, d_z, d_n * r), (d_h * z,)


def _elman(activation: Callable[[Value], Value], slope: Callable[[Value], Value]) -> Cell:
    def forward(from_input: Values, from_h: Values, state: Values) -> tuple[Values, Values]:
        h = activation(from_input[0] + from_h[0])
        return (h,), (h,)

    def backward(saved: Values, d_state: Values) -> tuple[Values, Values]:
        return (d_state[0] * slope(saved[0]),), (0.0,)

    return Cell(gates=1, states=1, saved=1, forward=forward, backward=backward)


def relu(x: Value) -> Value:
    return where(x < 0, 0.0, x)


# Each function, and its derivative in terms of its output.
ACTIVATIONS: dict[str, tuple[Callable[[Value], Value], Callable[[Value], Value]]] = {
    "tanh": (tanh, lambda y: 1 - y * y),
    "relu": (relu, lambda y: where(y > 0, 1.0, 0.0)),
    "sigmoid": (sigmoid, lambda y: y * (1 - y)),
}
CELLS = {
    "lstm": Cell(gates=4, states=2, saved=6, forward=_lstm_forward, backward=_lstm_backward),
    "gru": Cell(gates=3, states=1, saved=5, forward=_gru_forward, backward=_gru_backward, separate=True),
} | {name: _elman(*functions) for name, functions in ACTIVATIONS.items()}
