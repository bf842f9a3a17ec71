"""The records of a working set, and how a warp addresses the codes and the patch of its tile."""

from typing import Any, NamedTuple

from numpy import int32, uint32

from fastsep.backends.cuda.compilation import device_function, device_record, register_host_function
from fastsep.backends.cuda.filters import FilterLayout
from fastsep.backends.cuda.kernels.intrinsics import WARP_SIZE, ZERO, get_lane, read_lane, synchronize_warp
from fastsep.backends.cuda.kernels.regularization import Regularization, load_l1_weight
from fastsep.backends.cuda.kernels.tile_correlation import TILE_SIDE

MAX_IMAGE_PIXELS = 1 << 30
_OUTSIDE = -MAX_IMAGE_PIXELS  # its sum with any offset is negative, and fits 32 bits


class TileConstants(NamedTuple):
    filters: FilterLayout
    patch_pitch: int  # in shared memory
    patch_rows: int  # with those that the zero padding of the taps reaches
    min_curvature: Any
    has_weights: bool
    has_l1_weights: bool
    is_positive: bool
    uses_fixed_point: bool  # for the sum of a coordinate step's products


def get_patch_shape(layout: FilterLayout) -> tuple[int, int]:
    """The pitch and the rows. With this pitch, tap `t` lies `t` banks after the first, so no access conflicts."""
    return WARP_SIZE + layout.width, TILE_SIDE + (layout.slot_count * WARP_SIZE - 1) // layout.width


@device_record
class Tile(NamedTuple):
    """In a kernel, its fields are integers. On the host, they are arrays over the tiles."""

    image: Any
    top: Any
    left: Any
    height: Any
    width: Any
    image_height: Any
    image_width: Any
    rank: Any  # its index in `Tiling.order`


_TILE_FIELD_COUNT = len(Tile._fields)


class Tiling(NamedTuple):
    tile_count: int
    tiles: Any  # the int32 fields of a `Tile` for each
    order: Any  # in which a sweep visits the tiles
    neighbor_count: int
    neighbors: Any  # for each tile, those whose patches overlap its own, and itself; some may repeat
    image_offsets: Any  # of each image's first pixel
    wraps: int


class Pixels(NamedTuple):
    """The concatenation of the flattened images."""

    residual: Any  # w (b - D u)
    target: Any  # b
    weights: Any  # w


class CodeLists(NamedTuple):
    """Each tile has `capacity` slots, of which the first `counts[tile]` are listed codes."""

    capacity: int
    counts: Any
    keys: Any
    values: Any
    changes: Any  # of each value in its last sweep


class TileStatistics(NamedTuple):
    """Arrays over the tiles. The first four are as in `IMAGE_STATISTICS`."""

    squared_residual: Any
    residual_dot_target: Any
    penalty_value: Any
    peak_correlation: Any
    scan_lam: Any  # of the last scan
    is_stale: Any  # whether the patch or the filters have changed since then


@device_record
class ImageSchedule(NamedTuple):
    """A record of `SCHEDULE`. On the device, all its fields have the working dtype."""

    lam: Any
    scan_lam: Any
    skip_threshold: Any
    sweep_count: Any
    epoch_count: Any
    relaxation: Any
    momentum: Any
    is_correction: Any


_SCHEDULE_FIELD_COUNT = len(ImageSchedule._fields)


@device_record
class PatchIndex(NamedTuple):
    """Lane `i` holds the offsets of row `i` and of column `i` of a patch. Outside the image, they are negative."""

    image_offset: int
    row_offset: Any
    column_offset: Any


@device_function
def load_tile(tiling: Tiling, tile_index: int) -> Tile:
    fields = tiling.tiles + tile_index * _TILE_FIELD_COUNT
    return Tile(fields[0], fields[1], fields[2], fields[3], fields[4], fields[5], fields[6], fields[7])


@device_function
def load_schedule(schedule: Any, image: int) -> ImageSchedule:
    fields = schedule + image * _SCHEDULE_FIELD_COUNT
    return ImageSchedule(fields[0], fields[1], fields[2], fields[3], fields[4], fields[5], fields[6], fields[7])


def make_key(filter_index: Any, row: Any, column: Any) -> Any:
    """A code's filter and its position in the tile, in 28 bits. It takes arrays on the host too."""
    return filter_index << 8 | row << 4 | column


register_host_function(make_key)


@device_function
def split_key(key: int) -> tuple[int, int, int]:
    return key >> 8 & 0xFFFFF, key >> 4 & 15, key & 15


@device_function
def load_code(lists: CodeLists, tile_index: int, slot: int, is_listed: bool) -> tuple[Any, Any]:
    """The key and the value. A lane past the end of the list gets a code of value zero, which changes nothing."""
    key = int32(0)
    value = ZERO
    if is_listed:
        key = lists.keys[tile_index * lists.capacity + slot]
        value = lists.values[tile_index * lists.capacity + slot]
    return key, value


@device_function
def store_code(lists: CodeLists, tile_index: int, slot: int, key: int, value: Any, change: Any) -> None:
    offset = tile_index * lists.capacity + slot
    lists.keys[offset] = key
    lists.values[offset] = value
    lists.changes[offset] = change


@device_function
def weigh_lam(constants: TileConstants, regularization: Regularization, tile: Tile, key: int, lam: Any) -> Any:
    """`lam` times the l1 weight of a code."""
    if not constants.has_l1_weights:
        return lam
    filter_index, row, column = split_key(key)
    weights = regularization.l1_weights
    return lam * load_l1_weight(weights, filter_index, tile.image, 0, tile.top + row, tile.left + column)


@device_function
def _locate_on_axis(first: int, patch_length: int, length: int, stride: int, wraps: int) -> Any:
    index = first + get_lane()
    if wraps and index < 0:  # one period suffices, since no image is shorter than the filters
        index += length
    elif wraps and index >= length:
        index -= length
    return int32(index * stride if get_lane() < patch_length and 0 <= index < length else _OUTSIDE)


@device_function
def locate_patch(layout: FilterLayout, tiling: Tiling, tile: Tile) -> PatchIndex:
    top = tile.top - layout.height // 2
    left = tile.left - layout.width // 2
    return PatchIndex(
        tiling.image_offsets[tile.image],
        _locate_on_axis(top, tile.height + layout.height - 1, tile.image_height, tile.image_width, tiling.wraps),
        _locate_on_axis(left, tile.width + layout.width - 1, tile.image_width, 1, tiling.wraps),
    )


@device_function
def locate_pixel(patch: PatchIndex, row: int) -> Any:
    """The offset in the image of the pixel in this row of the lane's column; it is negative if there is none."""
    return int32(read_lane(patch.row_offset, row) + patch.column_offset)


@device_function
def load_pixel(pixels: Any, patch: PatchIndex, offset: int) -> Any:
    return (pixels + patch.image_offset)[uint32(offset)] if offset >= 0 else ZERO


@device_function
def load_patch(constants: TileConstants, shared: Any, first: int, pixels: Any, patch: PatchIndex) -> None:
    """Copy a patch to shared memory from index `first` on, with zeros outside the image."""
    lane = get_lane()
    for row in range(constants.patch_rows):
        value = ZERO
        if row < TILE_SIDE + constants.filters.height - 1:
            value = load_pixel(pixels, patch, locate_pixel(patch, row))
        shared[first + row * constants.patch_pitch + lane] = value
    synchronize_warp()


@device_function
def locate_taps(constants: TileConstants, offsets: Any) -> None:
    """The offsets in the shared patch, from an atom's corner, of the lane's tap in each slot."""
    width = constants.filters.width
    for slot in range(constants.filters.slot_count):
        tap_index = slot * WARP_SIZE + get_lane()
        offsets[slot] = tap_index + uint32(tap_index) // uint32(width) * (constants.patch_pitch - width)
