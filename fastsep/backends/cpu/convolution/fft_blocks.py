"""The blocks of an overlap-save: their layout, and the kernels that load and store them.

A block is transformed as one flat sequence. A tap that passes the end of a row then reads the next row instead of
wrapping around, which changes only outputs that are discarded. So a block may have any shape that fits the transform.
"""

from typing import Any, NamedTuple

from fastsep._types import Array, Shape
from fastsep.backends.common.compilation import compile_inline, compile_kernel, compile_subroutine
from fastsep.backends.cpu.convolution.padding import BoxLayout, copy_padded_box, fill_zeros
from fastsep.backends.cpu.convolution.tiles import TileGrid, locate_tile
from fastsep.backends.cpu.runtime.simd import count_lanes, make_zeros
from fastsep.backends.cpu.runtime.simd_complex import interleave_lanes, take_even_lanes
from fastsep.backends.cpu.runtime.simd_memory import (
    copy_scalar_nontemporal,
    get_misalignment,
    load_like,
    load_scalar,
    load_vector,
    prefetch_line,
    store_nontemporal,
    store_vector,
)

_PREFETCHED_ROWS = 4  # the rows of a block are too short for the processor to prefetch the output


class BlockGrid(NamedTuple):
    """Blocks are numbered image by image. The shapes are `(z, y, x)` triples, as in `Geometry`."""

    tiles: TileGrid  # the outputs that are kept of each block of one image
    block_shape: Shape
    blocks_per_image: int
    block_count: int
    source_shape: Shape
    size: Shape
    origin: Shape
    stride: Shape
    mode: int
    source_image_stride: int
    output_image_stride: int
    output_stride: int  # between the maps of two outputs
    pairs_outputs: bool  # whether a sequence carries two outputs of one block
    blocks_per_sequence: int
    is_folded: bool
    is_nontemporal: bool  # whether real outputs bypass the cache
    is_complex: bool  # whether each pair of outputs is stored as complex numbers
    segment_count: int  # of a sequence, as in `block_fft`
    segment_length: int
    segment_pitch: int


@compile_subroutine
def _load_block(source: Array, grid: BlockGrid, block_index: int, values: Array) -> None:
    """Fill `values` with a block, and with zeros wherever no output reads them, or if there is no such block."""
    if block_index >= grid.block_count:
        fill_zeros(values, 0, len(values))
        return
    image_index, tile_index = divmod(block_index, grid.blocks_per_image)
    corner, box = locate_tile(grid.tiles, tile_index)
    depth, height, width = grid.block_shape
    stride = grid.stride
    source_corner = (
        corner[0] * stride[0] - grid.origin[0],
        corner[1] * stride[1] - grid.origin[1],
        corner[2] * stride[2] - grid.origin[2],
    )
    source_box = (
        min((box[0] - 1) * stride[0] + grid.size[0], depth),
        min((box[1] - 1) * stride[1] + grid.size[1], height),
        min((box[2] - 1) * stride[2] + grid.size[2], width),
    )
    first_zero = depth * height * width if source_box == grid.block_shape else 0
    fill_zeros(values, first_zero, len(values) - first_zero)
    source_offset = image_index * grid.source_image_stride
    layout = BoxLayout(0, height * width, width)
    copy_padded_box(source, source_offset, grid.source_shape, grid.mode, source_corner, source_box, values, layout)


@compile_kernel
def load_sequences(source: Array, grid: BlockGrid, first_transform: int, scratch: Array, sequences: Array) -> None:
    """Fill a batch of `sequences` with their blocks. `scratch` has the size of one sequence."""
    length = grid.segment_count * grid.segment_length
    block_length = 2 * length if grid.is_folded else length
    for batch_index, sequence in enumerate(sequences):
        first_block = (first_transform + batch_index) * grid.blocks_per_sequence
        for part in range(grid.blocks_per_sequence):
            _load_block(source, grid, first_block + part, scratch[part * length :][:block_length])
        for segment_index in range(grid.segment_count):
            start = segment_index * grid.segment_length
            for index in range(0, grid.segment_length, count_lanes(scratch)):
                real = load_vector(scratch, start + index)
                imaginary = (
                    make_zeros(scratch, 1) if grid.pairs_outputs else load_vector(scratch, length + start + index)
                )
                store_vector(
                    sequence, segment_index * grid.segment_pitch + 2 * index, interleave_lanes(real, imaginary)
                )


@compile_inline
def _load_part(values: Array, offset: int) -> Any:
    """A register of every second element from `offset` on."""
    return take_even_lanes(load_vector(values, offset), load_vector(values, offset + count_lanes(values)))


@compile_inline
def _store_real_run(
    values: Array, step: int, count: int, gain: float, scale: float, target: Array, prefetch_distance: int
) -> None:
    lane_count = count_lanes(values)
    if step == 1 and count >= lane_count:
        for unclipped_x in range(0, count, lane_count):
            x = min(unclipped_x, count - lane_count)  # the last register overlaps the previous one
            prefetch_line(target, x + prefetch_distance)
            store_vector(target, x, _load_part(values, 2 * x) * gain * scale)
    else:
        for x in range(count):
            target[x] = load_scalar(values, 2 * x * step) * gain * scale


@compile_inline
def _stream_value(values: Array, x: int, gain: float, scale: float, target: Array) -> None:
    """It overwrites the value in `values`, which no other output reads."""
    values[2 * x] = load_scalar(values, 2 * x) * gain * scale
    copy_scalar_nontemporal(target, x, values, 2 * x)


@compile_inline
def _stream_real_run(values: Array, count: int, gain: float, scale: float, target: Array) -> None:
    """As `_store_real_run` with a step of 1, past the cache. An ordinary store among these would stall them."""
    lane_count = count_lanes(values)
    start = min(-get_misalignment(target, 0) % lane_count, count)
    end = count - (count - start) % lane_count
    for x in range(start):
        _stream_value(values, x, gain, scale, target)
    for x in range(start, end, lane_count):
        store_nontemporal(target, x, _load_part(values, 2 * x) * gain * scale)
    for x in range(end, count):
        _stream_value(values, x, gain, scale, target)


@compile_inline
def _store_complex_run(
    values: Array, step: int, count: int, gains: Any, scale: float, target: Array, prefetch_distance: int
) -> None:
    lane_count = count_lanes(values)
    if step == 1 and count >= lane_count:
        zeros = make_zeros(values, 1)
        factors = interleave_lanes(zeros + gains[0], zeros + gains[1])
        for unclipped_x in range(0, count, lane_count):
            x = min(unclipped_x, count - lane_count)
            prefetch_line(target, 2 * x + prefetch_distance)
            store_vector(target, 2 * x, load_like(factors, values, 2 * x) * factors * scale)
    else:
        for x in range(count):
            target[2 * x] = load_scalar(values, 2 * x * step) * gains[0] * scale
            target[2 * x + 1] = load_scalar(values, 2 * x * step + 1) * gains[1] * scale


@compile_subroutine
def _store_block(values: Array, gains: Any, scale: float, grid: BlockGrid, block_index: int, output: Array) -> None:
    """Copy the kept outputs of a block, times a gain and `scale`. The product of those two could overflow.

    A real `output` takes the even elements of `values`, times the first of the `gains`.
    """
    image_index, tile_index = divmod(block_index, grid.blocks_per_image)
    corner, box = locate_tile(grid.tiles, tile_index)
    _, height, width = grid.tiles.shape
    step = grid.stride[2]
    prefetch_distance = _PREFETCHED_ROWS * width
    for z in range(box[0]):
        for y in range(box[1]):
            row_start = (z * grid.stride[0] * grid.block_shape[1] + y * grid.stride[1]) * grid.block_shape[2]
            row_index = (corner[0] + z) * height + corner[1] + y
            map_offset = image_index * grid.output_image_stride + row_index * width + corner[2]
            x = 0
            while x < box[2]:  # a run is the part of a row that lies in one segment
                segment_index, index = divmod(row_start + x * step, grid.segment_length)
                count = min(box[2] - x, (grid.segment_length - index + step - 1) // step)
                is_second_half = segment_index >= grid.segment_count  # of a folded sequence
                segment_index -= is_second_half * grid.segment_count
                run = values[segment_index * grid.segment_pitch + 2 * index + is_second_half :]
                gain = -gains[0] if is_second_half else gains[0]
                if grid.is_complex:
                    target = output[2 * (map_offset + x) :]
                    _store_complex_run(run, step, count, gains, scale, target, 2 * prefetch_distance)
                elif grid.is_nontemporal and step == 1:
                    _stream_real_run(run, count, gain, scale, output[map_offset + x :])
                else:
                    _store_real_run(run, step, count, gain, scale, output[map_offset + x :], prefetch_distance)
                x += count


@compile_kernel
def store_sequences(
    sequences: Array,
    grid: BlockGrid,
    first_transform: int,
    inverse_index: int,
    gains: Array,
    scale: float,
    output: Array,
) -> None:
    """Store the conjugates of a batch of `sequences`. Each output has one of the `gains`."""
    typed_scale = gains.dtype.type(scale)
    for batch_index, sequence in enumerate(sequences):
        first_block = (first_transform + batch_index) * grid.blocks_per_sequence
        for part in range(1 if grid.is_complex or grid.is_folded else 2):
            block_index = first_block if grid.pairs_outputs else first_block + part
            output_index = 2 * inverse_index + part if grid.pairs_outputs else inverse_index
            if block_index < grid.block_count and output_index < len(gains):
                gain = -gains[output_index] if part else gains[output_index]
                imaginary_gain = -gains[output_index + 1] if grid.is_complex else gain
                target = output[output_index * grid.output_stride :]
                _store_block(sequence[part:], (gain, imaginary_gain), typed_scale, grid, block_index, target)
