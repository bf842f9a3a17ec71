"""How `scipy.ndimage` extends an array beyond its edges."""

from fastsep.backends.common.compilation import make_jitable

CONSTANT, WRAP, REFLECT, MIRROR, NEAREST = range(5)
MODES = {
    "constant": CONSTANT,
    "grid-constant": CONSTANT,
    "wrap": WRAP,
    "grid-wrap": WRAP,
    "reflect": REFLECT,
    "grid-mirror": REFLECT,
    "mirror": MIRROR,
    "nearest": NEAREST,
}


@make_jitable
def map_source_index(index: int, length: int, mode: int) -> int:
    """The index that `mode` reads instead of `index` on an axis of this `length`; -1 stands for the value zero."""
    if 0 <= index < length:
        return index
    if mode == CONSTANT:
        return -1
    if mode == NEAREST or length == 1:
        return 0 if index < 0 else length - 1
    if mode == WRAP:
        return index % length
    period = 2 * length - (2 if mode == MIRROR else 0)
    index %= period
    return index if index < length else period - index - (mode == REFLECT)
