"""Integer arithmetic on array shapes."""

from fastsep._types import Shape


def as_volume(shape: Shape) -> tuple[int, int, int]:
    """The shape with leading ones, as kernels see it."""
    depth, height, width = (1, 1, *shape)[-3:]
    return depth, height, width


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def divide_up(count: int, divisor: int) -> int:
    """The ceiling of the quotient."""
    return -(-count // divisor)
