"""The positions that a correlation reads and writes."""

import math
from functools import lru_cache
from typing import NamedTuple

from fastsep._types import Shape
from fastsep.backends.common.shapes import as_volume
from fastsep.backends.protocol import FilteringJob


class Geometry(NamedTuple):
    """Tap `t` of output `p` reads the pixel `p * stride + t - origin`. Each shape is a `(z, y, x)` triple."""

    image_count: int
    shape: Shape
    output_shape: Shape
    size: Shape
    origin: Shape
    stride: Shape
    mode: str

    @property
    def output_count(self) -> int:
        """Of one filter, over all images."""
        return self.image_count * math.prod(self.output_shape)


@lru_cache(maxsize=64)
def create_geometry(job: FilteringJob, size: Shape) -> Geometry:
    origin = [(taps - job.flip_filters) // 2 - start for taps, start in zip(size, job.start, strict=True)]
    return Geometry(
        image_count=job.stack_shape[0],
        shape=as_volume(job.stack_shape[1:]),
        output_shape=as_volume(job.output_shape),
        size=as_volume(size),
        origin=(0, 0, *origin)[-3:],
        stride=as_volume(job.stride),
        mode=job.mode,
    )


@lru_cache(maxsize=64)
def merge_images(geometry: Geometry) -> Geometry:
    """A stack of signals or images as one volume, along whose leading axis the filters have one tap.

    Other stacks are returned unchanged. The images must be adjacent in memory, so they must have no channels.
    """
    is_unused = [
        length == taps == 1 and origin == 0
        for length, taps, origin in zip(geometry.shape, geometry.size, geometry.origin, strict=True)
    ]
    if not is_unused[0]:
        return geometry
    axis = int(is_unused[1])

    def replace_axis(values: Shape, value: int) -> Shape:
        return *values[:axis], value, *values[axis + 1 :]

    return geometry._replace(
        image_count=1,
        shape=replace_axis(geometry.shape, geometry.image_count),
        output_shape=replace_axis(geometry.output_shape, geometry.image_count),
        stride=replace_axis(geometry.stride, 1),
    )
