"""The number formats of a product's operands. The command line's help needs them, so this imports little."""

from typing import Literal, get_args

Precision = Literal["auto", "float32", "bfloat16", "int16", "int8"]
PRECISIONS: tuple[str, ...] = get_args(Precision)
