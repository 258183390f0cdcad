"""Small facts about numbers that many modules need."""

FLOAT_DTYPES = ("float32", "float16", "bfloat16")
"""The types in which checkpoints hold dense weights and scales."""


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)
