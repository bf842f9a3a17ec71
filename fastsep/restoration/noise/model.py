"""The description of an image's noise."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

import numpy as np

from fastsep import _checks
from fastsep._types import Array
from fastsep.restoration.color import COLOR_CHANNEL_COUNT

_CHANNEL_FIELDS = ("sigma", "gain", "offset", "row_sigma", "column_sigma", "hot_fraction")
_SIGNED_FIELDS = ("gain", "offset")


def _read_array(value: Any, name: str, *, is_signed: bool = False) -> Array:
    """A checked, read-only copy in float64."""
    array = _checks.as_real_array(value, name) if is_signed else _checks.as_non_negative_array(value, name)
    array = np.array(_checks.check_finite(array, name), float)
    array.flags.writeable = False
    return array


def _read_channel_values(value: Any, name: str) -> float | Array:
    if isinstance(value, float) and 0 <= value < np.inf:  # the checks of an array would slow down small images
        return float(value)
    array = _read_array(value, name, is_signed=name in _SIGNED_FIELDS)
    if array.ndim > 1:
        raise ValueError(f"{name} must be a number or one for each channel, not of shape {array.shape}")
    return array if array.ndim else float(array)


def _read_spectrum(value: Any, name: str, max_ndim: int) -> Array:
    spectrum = _read_array(value, name)
    if not 2 <= spectrum.ndim <= max_ndim:
        expected = "(rows, columns) or (channels, rows, columns)" if max_ndim > 2 else "(rows, columns)"
        raise ValueError(f"{name} must have the shape {expected}, not {spectrum.shape}")
    maximum = spectrum.max(axis=(-2, -1), keepdims=True)
    if not maximum.all():
        raise ValueError(f"{name} is zero at every frequency")
    spectrum = spectrum / maximum
    return _read_array(spectrum / spectrum.mean(axis=(-2, -1), keepdims=True), name)


@dataclass(frozen=True, eq=False, repr=False)
class Noise:
    """Noise of variance ``gain * (signal - offset) + sigma**2``, in the image's units.

    `estimate_noise` returns one, and ``denoise(noise=...)`` takes one. The parameters are also its attributes.

    Parameters
    ----------
    sigma : float, or one for each channel
        The standard deviation at a signal of `offset`, such as a camera's read noise.
    gain : float, or one for each channel
        The image's units per photon. It is negative if the variance decreases with the signal, as in an inverted image.
    offset : float, or one for each channel
        The signal without light.
    spectrum : array, optional
        The relative power of spatially correlated noise along the last two spatial axes, on a DFT grid of any size in
        the order of `numpy.fft.fft2`, perhaps with a leading axis of channels. It is scaled to a mean of one.
        By default the noise is white.
    correlation : float
        The correlation coefficient between any two of three colours: from -0.5 to 1, which is luminance noise.
    chroma_spectrum : array, optional
        The spectrum of the chrominances of three colours, if it differs from `spectrum`, which is then the luminance's.
    row_sigma, column_sigma : float, or one for each channel
        Stripes: the standard deviation of an additional offset of each row, and of each column.
    hot_fraction : float, or one for each channel
        The fraction of hot and dead pixels. If it is positive, isolated outliers are replaced.

    Examples
    --------
    >>> import fastsep as fs
    >>> fs.Noise(sigma=3, gain=2, offset=100).compute_sigma(108).round(6)
    np.float64(5.0)
    """

    sigma: Any = 0.0
    gain: Any = 0.0
    offset: Any = 0.0
    spectrum: Any = None
    _: KW_ONLY
    correlation: float = 0.0
    chroma_spectrum: Any = None
    row_sigma: Any = 0.0
    column_sigma: Any = 0.0
    hot_fraction: Any = 0.0

    def __post_init__(self) -> None:
        for name in _CHANNEL_FIELDS:
            object.__setattr__(self, name, _read_channel_values(getattr(self, name), name))
        for name, max_ndim in ("spectrum", 3), ("chroma_spectrum", 2):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _read_spectrum(getattr(self, name), name, max_ndim))
        correlation = _checks.as_real_array(self.correlation, "correlation")
        if correlation.ndim or not -0.5 <= correlation <= 1:
            raise ValueError(f"correlation must be a number from -0.5 to 1, not {self.correlation}")
        object.__setattr__(self, "correlation", float(correlation))
        if len(set(self._count_channels().values())) > 1:
            raise ValueError(f"the parameters of the noise disagree on the channel count: {self._count_channels()}")

    def _count_channels(self) -> dict[str, int]:
        """The channel count of each parameter that implies one."""
        counts = {name: len(value) for name in _CHANNEL_FIELDS if not isinstance(value := getattr(self, name), float)}
        if self.spectrum is not None and self.spectrum.ndim == 3:
            counts["spectrum"] = len(self.spectrum)
        if self.correlation:
            counts["correlation"] = COLOR_CHANNEL_COUNT
        if self.chroma_spectrum is not None:
            counts["chroma_spectrum"] = COLOR_CHANNEL_COUNT
        return counts

    def compute_sigma(self, signal: Any) -> Any:
        """The standard deviation at this signal, without stripes. Channels lie along the last axis."""
        # No value is squared, so any unit is safe.
        distance = np.subtract(signal, self.offset, dtype=float) * np.sign(self.gain)
        shot_sigma = np.sqrt(np.abs(self.gain)) * np.sqrt(np.abs(distance))
        reduced_sigma = np.sqrt(np.maximum(self.sigma - shot_sigma, 0)) * np.sqrt(self.sigma + shot_sigma)
        return np.where(distance >= 0, np.hypot(self.sigma, shot_sigma), reduced_sigma)[()]

    @property
    def is_uniform_white(self) -> bool:
        """Whether one `sigma` for all channels describes this noise."""
        others = (getattr(self, name) for name in _CHANNEL_FIELDS if name not in ("sigma", "offset"))
        return self.spectrum is None and not self._count_channels() and not any(others)

    @property
    def has_defects(self) -> bool:
        """Whether it includes stripes or hot pixels."""
        return any(map(np.any, (self.row_sigma, self.column_sigma, self.hot_fraction)))

    @property
    def needs_planes(self) -> bool:
        """Whether it has a part that a signal of one axis cannot have."""
        return self.has_defects or self.spectrum is not None or self.chroma_spectrum is not None

    def select_channel(self, channel_index: int, scale: float = 1.0) -> Noise:
        """The variance, stripes and hot pixels of channel `channel_index`, for pixels multiplied by `scale`."""
        values = {name: np.take(getattr(self, name), channel_index, mode="clip") for name in _CHANNEL_FIELDS}
        return Noise(**{name: value if name == "hot_fraction" else scale * value for name, value in values.items()})

    def __repr__(self) -> str:
        parts = []
        for field in fields(self):
            value = getattr(self, field.name)
            if np.ndim(value) > 1:
                parts.append(f"{field.name}=<{' x '.join(map(str, value.shape))}>")
            elif field.name == "sigma" or np.any(value):
                text = np.array2string(np.asarray(value), separator=", ", formatter={"all": "{:.4g}".format})
                parts.append(f"{field.name}={text}")
        return f"Noise({', '.join(parts)})"

    def check_channel_count(self, channel_count: int) -> None:
        """Raise `ValueError` unless this noise fits an image with `channel_count` channels."""
        for name, count in self._count_channels().items():
            if count != channel_count:
                raise ValueError(f"{name} is for {count} channels, but the image has {channel_count} in channel_axis")
