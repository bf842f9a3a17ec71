"""Codes together with all else that describes an image: the bank, the boundary and the smooth part."""

from collections.abc import Mapping
from typing import Any

from fastsep import _checks, _stores
from fastsep._arrays import copy_gpu_array_to_host
from fastsep._regions import expand_index, resolve_index_entry
from fastsep._types import Array
from fastsep.backends.common.workers import limit_kernel_workers
from fastsep.backends.device_scope import DeviceScope
from fastsep.banks.base import Bank
from fastsep.banks.chunked_synthesis import RegionSynthesis, add_in_place, needs_chunked_synthesis
from fastsep.banks.codes import Codes
from fastsep.banks.registry import pack_bank, unpack_bank


class EncodedImage(Codes):
    """What `load` gives for a file of `EncodeResult.save` or of ``fastsep encode``. It also serves as its `Codes`.

    Parameters
    ----------
    codes : Codes
    bank : Bank
    boundary : {"constant", "wrap"}
    low : array or None
        The smooth part.
    lam : float
        The weight of the penalty that gave the codes.
    """

    codes: Codes
    bank: Bank
    boundary: str
    low: Array | None
    lam: float
    _synthesis: RegionSynthesis

    def __init__(self, codes: Codes, bank: Bank, boundary: str, low: Array | None, lam: float) -> None:
        if codes.shape[0] != len(bank):
            raise ValueError(f"the codes have {codes.shape[0]} filters, but the bank has {len(bank)}")
        axes = bank.read_map_axes(codes)
        if low is not None and tuple(low.shape) != axes.image.shape:
            raise ValueError(f"low has shape {low.shape}, but the image has shape {axes.image.shape}")
        _checks.check_choice(boundary, "boundary", _checks.BOUNDARIES)
        self._set_attributes(**vars(codes) | {"codes": codes, "bank": bank, "boundary": boundary})
        self._set_attributes(low=low, lam=lam, _synthesis=RegionSynthesis(bank, codes, axes, boundary))

    def _reconstruct_region(self, index: Any) -> Array:
        shape = self._synthesis.axes.image.shape
        entries = expand_index(index, len(shape), "region")
        ranges = [resolve_index_entry(entry, length, "region") for entry, length in zip(entries, shape, strict=True)]
        region = tuple(slice(min(indices[0], indices[-1]), max(indices[0], indices[-1]) + 1) for indices in ranges)
        block = self._synthesis.synthesize_region(region)
        if self.low is not None:
            add_in_place(block, _stores.load_block(self.low[region]))
        steps = (slice(None, None, entry.step) if isinstance(entry, slice) else 0 for entry in entries)
        return block[*steps]

    def reconstruct(self, *, region: Any = None, out: Any = None, workers: int | None = None) -> Array:
        """The image that the codes describe, with its smooth part.

        `region`, a tuple of slices such as ``np.s_[:100, 50:80]``, gives that part of it from the codes that reach
        there. `out` takes floats: an array, or a memmap, Zarr or HDF5 array, which is written in chunks.
        """
        with limit_kernel_workers(workers), DeviceScope(None, self.values, out) as scope:
            output = scope.import_output(out)
            if out is not None and _stores.is_overwritten_by(scope.import_array(self.low), output):
                raise ValueError("out overlaps this result's smooth part or its source, which it would overwrite")
            if region is not None:
                block = self._reconstruct_region(region)
                if out is None:
                    return block
                _stores.write_region(_stores.check_output_store(output, tuple(block.shape)), (...,), block)
                return out
            if _stores.is_array_store(self.low) or needs_chunked_synthesis(self.codes, output):
                if out is not None:
                    _stores.check_output_store(output, self._synthesis.axes.image.shape)
                return self._synthesis.synthesize_in_chunks(out, self.low)
            image = self.bank.synthesize(self.codes, self.boundary, out=out)
            if self.low is not None:
                add_in_place(image, self.low)
            return image

    def to_arrays(self) -> dict[str, Any]:
        arrays = self.codes.to_arrays() | pack_bank(self.bank) | {"boundary": self.boundary, "lam": self.lam}
        if _stores.is_dask_array(self.low):
            return arrays | {"low": _stores.spill_store(self.low, "the smooth part")}
        return arrays if self.low is None else arrays | {"low": copy_gpu_array_to_host(self.low)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> EncodedImage:
        low = arrays.get("low")
        if low is not None and low.dtype.kind != "f":
            raise ValueError(f"low must hold floats, not {low.dtype}")
        return cls(Codes.from_arrays(arrays), unpack_bank(arrays), str(arrays["boundary"]), low, float(arrays["lam"]))

    def __repr__(self) -> str:
        return f"EncodedImage(codes={self.codes!r}, bank={self.bank!r}, boundary={self.boundary!r})"
