"""Whole numbers, rounded up."""


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
