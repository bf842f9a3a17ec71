"""The synthesis of one region of an image, and with it that of an array store, chunk by chunk."""

from __future__ import annotations  # `base` imports this module

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fastsep import _stores
from fastsep._arrays import is_gpu_array
from fastsep._axes import ImageAxes
from fastsep._regions import (
    Region,
    compute_margins,
    convert_to_image_region,
    convert_to_map_region,
    dilate_region,
    locate_region,
)
from fastsep._types import Array
from fastsep.backends.device_scope import DeviceScope
from fastsep.banks.code_arrays import convert_to_ranges
from fastsep.banks.codes import Codes

if TYPE_CHECKING:
    from fastsep.banks.base import Bank

_MIN_CHUNK_LENGTH = 4  # in margins


def needs_chunked_synthesis(maps: Any, out: Any) -> bool:
    has_large_store = _stores.is_large_store(maps) or _stores.is_large_store(out)
    return _stores.is_external_store(out) or (has_large_store and not _stores.is_overwritten_by(maps, out))


@dataclass(frozen=True)
class RegionSynthesis:
    """`maps` are `Codes`, or dense in an array or a store. Regions are those of the image."""

    bank: Bank
    maps: Any
    axes: ImageAxes
    boundary: str
    method: str = "auto"
    device: str | None = None

    def synthesize_region(self, region: Region) -> Array:
        """It reads only the codes whose atoms reach the region."""
        map_axes = self.axes.maps
        map_region = convert_to_map_region(region, self.axes)
        margins = compute_margins(self.bank.size, map_axes)
        extent = dilate_region(map_region, margins, map_axes.shape, is_periodic=self.boundary == "wrap")
        if isinstance(self.maps, Codes):
            maps: Any = self.maps.crop_maps(convert_to_ranges(extent))
        else:
            maps = _stores.load_block(_stores.slice_region(self.maps, (slice(0, len(self.bank)), *extent)))
        # If the block wraps around, only its margins are affected.
        block = self.bank.synthesize(
            maps, self.boundary, method=self.method, channel_axis=self.axes.image.stack_axes, device=self.device
        )
        channels = None if self.axes.bank_channel_axis is None else region[self.axes.bank_channel_axis]
        return block[convert_to_image_region(locate_region(map_region, extent), self.axes, channels)]

    def synthesize_in_chunks(self, out: Any, addend: Any = None) -> Any:
        """Fill a checked `out`, or a new array, with the image plus `addend`, which is an array or a store."""
        image_axes = self.axes.image
        if out is None:
            out = _stores.allocate_result(image_axes.shape, _stores.get_store_working_dtype(self.maps))
        min_lengths = [_MIN_CHUNK_LENGTH * margin for margin in compute_margins(self.bank.size, image_axes)]
        if self.axes.bank_channel_axis is not None:
            min_lengths[self.axes.bank_channel_axis] = image_axes.channel_count
        map_values_per_pixel = 1 if isinstance(self.maps, Codes) else len(self.bank)
        with DeviceScope(self.device, out) as scope:
            output = scope.import_output(out)
            for region in _stores.split_output(output, image_axes, tuple(min_lengths), map_values_per_pixel):
                block = self.synthesize_region(region)
                if addend is not None:
                    add_in_place(block, _stores.load_block(addend[region]))
                _stores.write_region(output, region, block)
        return out


def add_in_place(image: Any, addend: Any) -> None:
    """Each may be on the host or on a GPU."""
    with DeviceScope(None, image, addend) as scope:
        pixels = scope.import_array(image)
        addend = scope.import_array(addend)
        pixels += scope.backend.to_device(addend) if is_gpu_array(pixels) else scope.backend.to_host(addend)
