"""The baseline job, and the variants that differ from it in one parameter."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from skimage import color, data, util

import fastsep as fs

from ..compare.inputs import create_chirp_signals, create_volume


def _create_mosaic() -> np.ndarray:
    """2048x2048 in colour, from other images than those of the headline jobs."""
    tiles = []
    for load_image in data.coffee, data.astronaut, data.chelsea, data.rocket:
        padded = np.pad(load_image(), ((0, 700), (0, 700), (0, 0)), "symmetric")
        tiles.append(np.pad(padded, ((0, 30), (0, 0), (0, 0)), "symmetric")[:1024, :1024])
    return util.img_as_float32(np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])]))


def _create_stack(data_name: str) -> np.ndarray:
    if data_name in ("signal", "long filters"):
        return create_chirp_signals(1, 1_000_000)
    if data_name == "volume":
        return create_volume(96, seed=0)[None]
    mosaic = _create_mosaic()
    grey = color.rgb2gray(mosaic)
    return {
        "500x560": grey[None, :500, :560],
        "64x64": grey[None, 200:264, 300:364],
        "2048x2048": grey[None],
        "colour": np.moveaxis(mosaic[:500, :560], -1, 0),
        "stack": grey.reshape(64, 32, 64, 32).swapaxes(1, 2).reshape(-1, 32, 32)[::4][:1000],
    }[data_name]


@dataclass(frozen=True)
class Case:
    data_name: str = "500x560"
    filter_count: int = 36
    filter_side: int = 12
    kind: str = "separable"
    dtype: str = "float32"
    boundary: str = "constant"
    is_masked: bool = False
    lam_factor: float = 1.0  # on the default lam
    core_count: int | None = None
    avx2: bool = False

    @cached_property
    def stack(self) -> np.ndarray:
        """`(image_count, *shape)`, from about 0 to `peak_value`."""
        return np.ascontiguousarray(self.peak_value * _create_stack(self.data_name), self.dtype)

    @property
    def peak_value(self) -> float:
        return 255.0 if self.dtype == "uint8" else 1.0

    @property
    def filter_size(self) -> tuple[int, ...]:
        return {"signal": (64,), "long filters": (1000,), "volume": (8, 8, 8)}.get(
            self.data_name, (self.filter_side,) * 2
        )

    @property
    def has_baseline_bank(self) -> bool:
        return (self.filter_count, self.filter_side, self.kind) == (Case.filter_count, Case.filter_side, Case.kind)

    @property
    def coding_iteration_count(self) -> int:
        """Enough to end near the optimum."""
        return round(10 - 5 * min(math.log(self.lam_factor), 0))

    @cached_property
    def known_mask(self) -> np.ndarray:
        return np.random.default_rng(0).random(self.stack.shape[1:]) < 0.5

    @property
    def problem_options(self) -> dict[str, object]:
        """The options that `encode` and `learn` share."""
        return {"boundary": self.boundary, "weights": self.known_mask if self.is_masked else None}

    @cached_property
    def bank(self) -> fs.Bank:
        """Learned for a few iterations from a part of the data."""
        images = Case().stack if len(self.filter_size) == 2 else self.crop_stack(1 << 18).astype(np.float32)
        kind = "dense" if self.kind == "mixed" else self.kind
        bank = fs.learn(images, self.filter_count, self.filter_size, kind=kind, tol=0, max_iter=20).bank
        return fs.approximate(bank, 16).bank if self.kind == "mixed" else bank

    @cached_property
    def lam(self) -> float:
        return self.lam_factor * fs.encode(self.stack, self.bank, channel_axis=0, tol=0, max_iter=0).lam

    def select_crop(self, pixel_count: int) -> tuple[slice, ...]:
        """The index of about `pixel_count` pixels of the stack: the centres of evenly spaced images."""
        image_count, *shape = self.stack.shape
        min_count = 3 if self.data_name == "colour" else 1
        selected_count = min(image_count, max(pixel_count // math.prod(shape), min_count))
        image_stride = image_count // selected_count
        side = max(round((pixel_count / selected_count) ** (1 / len(shape))), 4 * self.filter_size[0])
        starts = [max(length - side, 0) // 2 for length in shape]
        return slice(image_stride // 2, None, image_stride), *(slice(start, start + side) for start in starts)

    def crop_stack(self, pixel_count: int) -> np.ndarray:
        return self.stack[self.select_crop(pixel_count)]

    def subtract_lowpass(self, stack: np.ndarray) -> np.ndarray:
        """What `encode` codes of these images."""
        return stack - fs.encode(stack, self.bank, channel_axis=0, tol=0, max_iter=0).low


BASELINE = Case()
CASES = {
    "usual": BASELINE,
    **{
        name: replace(BASELINE, data_name=name)
        for name in ("64x64", "2048x2048", "signal", "volume", "stack", "colour")
    },
    **{f"{count} filters": replace(BASELINE, filter_count=count) for count in (8, 144)},
    **{f"{side} taps": replace(BASELINE, filter_side=side) for side in (5, 8, 17, 32)},
    **{kind: replace(BASELINE, kind=kind) for kind in ("dense", "mixed")},
    "chain": replace(BASELINE, kind="chain", filter_side=24, filter_count=8),
    **{dtype: replace(BASELINE, dtype=dtype) for dtype in ("float64", "uint8")},
    "long filters": replace(BASELINE, data_name="long filters", filter_count=6),
    "wrap": replace(BASELINE, boundary="wrap"),
    "mask": replace(BASELINE, is_masked=True),
    **{f"lam x{factor}": replace(BASELINE, lam_factor=factor) for factor in (5, 0.2, 0.02)},
    # An optimum has at most about one code a pixel, so only a small bank reaches a density of 10%.
    "8 filters, lam x0.005": replace(BASELINE, filter_count=8, lam_factor=0.005),
    "1 thread": replace(BASELINE, core_count=1),
    "AVX2": replace(BASELINE, avx2=True),
}
