"""Figures. Each function draws on the Matplotlib axes `ax`, or on a new figure's, and returns them.

NaN, infinite and masked samples are unknown: they are magenta in an image, and gaps in a signal.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Colormap
from numpy.typing import ArrayLike
from skimage.util import montage

from fastsep import _checks
from fastsep._axes import has_trailing_channels, read_axes
from fastsep._loading import LoadingGuard
from fastsep._types import Array
from fastsep.banks.base import Bank, check_bank
from fastsep.banks.chain import Chain
from fastsep.banks.codes import Codes
from fastsep.banks.factoring import fit_rank_one
from fastsep.coding.encode import EncodeResult

__all__ = ["atoms", "bank", "before_after", "chain", "codes", "convergence", "events"]

_UNKNOWN_RGB = (1.0, 0.0, 1.0)
_GREY_COLORMAP = colormaps["gray"].with_extremes(bad=_UNKNOWN_RGB)
_SIGNED_COLORMAP = colormaps["RdBu_r"]
_MAX_TRACE_COUNT = 16


def _get_or_create_axes(ax: Axes | None, figure_size: tuple[float, float] = (6, 6)) -> Axes:
    if ax is not None:
        return ax
    with LoadingGuard():
        from matplotlib import pyplot

    return pyplot.figure(figsize=figure_size, layout="constrained").add_subplot()


def _hide_frame(ax: Axes, title: str) -> Axes:
    ax.set(title=title, xticks=[], yticks=[], frame_on=False)
    return ax


def _join_peak_planes(volume: Array) -> Array:
    """The three planes through the largest magnitude, side by side and padded with NaN."""
    peak = np.unravel_index(np.abs(volume).argmax(), volume.shape)
    planes = [volume.take(index, axis) for axis, index in enumerate(peak)]
    height = max(volume.shape)
    return np.hstack([np.pad(plane, ((0, height - len(plane)), (0, 1)), constant_values=np.nan) for plane in planes])


def _draw_mosaic(ax: Axes, filters: Array, colormap: Colormap, labels: Sequence[str] = ()) -> None:
    """Each filter at full contrast: a signal as a curve, and a volume as three planes."""
    tiles = [taps / (np.abs(taps).max() or 1) for taps in filters.astype(float)]
    if tiles[0].ndim == 3:
        tiles = [_join_peak_planes(tile) for tile in tiles]
    tile_width = tiles[0].shape[-1]
    tile_height = tile_width / 2 if tiles[0].ndim == 1 else len(tiles[0])
    spacing = max(round(max(tile_height, tile_width) / 12), 1)
    row_pitch = tile_height + spacing * (3 if labels else 1)
    column_pitch = tile_width + spacing
    aspect_ratio = 2 if labels else 1
    column_count = min(math.ceil(math.sqrt(len(tiles) * row_pitch / column_pitch * aspect_ratio)), len(tiles))
    row_count = math.ceil(len(tiles) / column_count)

    mosaic = np.full((row_count * math.ceil(row_pitch), column_count * column_pitch), np.nan)
    for index, tile in enumerate(tiles):
        row, column = divmod(index, column_count)
        top = (row + 1) * math.ceil(row_pitch) - math.ceil(tile_height)
        left = column * column_pitch
        if tile.ndim == 1:
            ax.plot(left + np.arange(tile_width), top + tile_height * (1 - tile) / 2, "C0", linewidth=1)
        else:
            mosaic[top : top + len(tile), left : left + tile_width] = tile
        if labels:
            ax.text(left + tile_width / 2 - 0.5, top - 1, labels[index], ha="center", va="bottom", size="small")
    ax.imshow(mosaic, colormap.with_extremes(bad=(0, 0, 0, 0)), vmin=-1, vmax=1, interpolation="nearest")


def _draw_color_mosaic(ax: Axes, filters: Array) -> None:
    """`(K, 3, height, width)` filters, each at full contrast around middle grey."""
    peaks = np.abs(filters).max(axis=(1, 2, 3), keepdims=True)
    tiles = np.moveaxis(0.5 + 0.5 * filters / np.where(peaks > 0, peaks, 1), 1, -1)
    ax.imshow(montage(tiles, fill=(1, 1, 1), padding_width=1, channel_axis=-1), interpolation="nearest")


def bank(bank: Bank, ax: Axes | None = None) -> Axes:
    """The bank's filters as a mosaic, each at full contrast. Three planes through its peak show a volume.

    Images of three channels are drawn in colour, signals with channels as an image with a row for each, and
    other filters with channels by their strongest one.
    """
    filters = check_bank(bank).to_dense()
    ax = _get_or_create_axes(ax)
    if bank.n_channels == 3 and bank.ndim == 2:
        _draw_color_mosaic(ax, filters)
    else:
        if bank.n_channels is not None and (bank.ndim > 1 or bank.n_channels == 1):
            energies = np.square(filters).reshape(*filters.shape[:2], -1).sum(axis=2)
            filters = filters[np.arange(len(filters)), energies.argmax(axis=1)]
        _draw_mosaic(ax, filters, _GREY_COLORMAP)
    channels = "" if bank.n_channels is None else f" in {bank.n_channels} channels"
    return _hide_frame(ax, f"{len(bank)} filters of {'x'.join(map(str, bank.size))}{channels}")


def _scale_rows(rows: Array) -> Array:
    """Each row to a largest magnitude of 0.45, so that rows one apart do not touch."""
    peaks = np.fmax.reduce(np.abs(rows), axis=1, keepdims=True)
    return np.asarray(0.45 * rows / np.where(peaks > 0, peaks, 1))


def atoms(bank: Bank, ax: Axes | None = None) -> Axes:
    """A row for each filter in a `bank` for signals: its spatial pattern as bars, beside its waveform.

    A full multichannel filter is drawn as its best rank-1 fit, and one without channels as its waveform alone.
    """
    if check_bank(bank).ndim != 1:
        raise ValueError(f"bank must hold filters of signals, not {bank}; use fastsep.plot.bank")
    waveforms = bank.to_dense().astype(float)
    (tap_count,) = bank.size
    ax = _get_or_create_axes(ax, (8, min(1 + 0.9 * len(bank), 12)))
    ticks = {0.0: str(-(tap_count // 2)), tap_count // 2: "0", tap_count - 1: str((tap_count - 1) // 2)}
    if bank.n_channels is not None:
        patterns, waveforms = fit_rank_one(waveforms)
        signs = np.sign(np.take_along_axis(patterns, np.abs(patterns).argmax(axis=1)[:, None], axis=1))
        waveforms *= signs
        bar_edges = np.linspace(-0.75 * tap_count, -0.15 * tap_count, bank.n_channels + 1)
        for index, pattern in enumerate(_scale_rows(patterns * signs)):
            ax.stairs(pattern - index, bar_edges, baseline=-index, fill=True, color=f"C{index}")
        ticks[bar_edges.mean()] = f"channels 0 to {bank.n_channels - 1}"
    for index, waveform in enumerate(_scale_rows(waveforms)):
        ax.plot(waveform - index, f"C{index}")
    ax.set_xticks(list(ticks), list(ticks.values()))
    ax.set_yticks(-np.arange(len(bank)), list(map(str, range(len(bank)))))
    ax.set(title=f"{len(bank)} atoms of {tap_count} taps", xlabel="samples from the event", ylabel="filter")
    return ax


def chain(chain: Chain, ax: Axes | None = None) -> Axes:
    """The composition of a chain's first kernel, its first two, and so on, up to the whole atom."""
    if not isinstance(chain, Chain):
        raise TypeError(f"chain must be a Chain, such as a result's .chain, not {type(chain).__name__}")
    kernel_counts = range(1, len(chain.kernels) + 1)
    prefixes = [Chain(chain.supports[:count], chain.kernels[:count], chain.weight) for count in kernel_counts]
    size = tuple(np.max([prefix.size for prefix in prefixes], axis=0).tolist())
    stages = np.stack([np.fft.fftshift(prefix.to_dense(size)) for prefix in prefixes])
    for stage in stages[:-1]:  # the sign of a partial composition is arbitrary
        stage *= np.sign(stage.flat[np.abs(stage).argmax()])
    labels = [f"{len(prefix.kernels)}: {prefix.n_taps} taps" for prefix in prefixes]
    ax = _get_or_create_axes(ax, (8, 5))
    _draw_mosaic(ax, stages, _SIGNED_COLORMAP, labels)
    return _hide_frame(ax, f"A chain of {len(prefixes)} kernels, stage by stage")


def _read_samples(image: ArrayLike, name: str, index: tuple[int | slice, ...]) -> Array:
    """`image[index]` as a float64 copy with NaN at its unknown samples."""
    samples = _checks.as_image_array(image, name)[index].astype(float)
    samples[np.isinf(samples)] = np.nan
    return samples


def _drop_alpha(image: Array) -> Array:
    """Grey for grey with or without alpha, and RGB for RGB or RGBA. An array without channels is unchanged."""
    if not has_trailing_channels(image.shape):
        return image
    return image[..., :3] if image.shape[-1] > 2 else image[..., 0]


def _read_middle_plane(image: ArrayLike, name: str) -> Array:
    """A signal, or a grey or RGB image; of a stack or a volume, the middle plane."""
    shape = np.shape(image)
    leading_shape = shape[:-3] if has_trailing_channels(shape) else shape[:-2]
    return _drop_alpha(_read_samples(image, name, tuple(length // 2 for length in leading_shape)))


def _scale_to_unit_range(samples: Array, reference: Array) -> Array:
    """Map the range of the known samples of `reference` to 0 to 1, and clip. NaN stays NaN."""
    known = reference[~np.isnan(reference)]
    if known.size == 0:
        return samples.clip(0, 1)
    minimum = known.min()
    maximum = known.max()
    return (samples.clip(minimum, maximum) - minimum) / (maximum - minimum or 1)


def _draw_image(ax: Axes, image: Array, **options: Any) -> None:
    """Draw a grey or RGB image with values from 0 to 1. A pixel with NaN in any channel is unknown."""
    if has_trailing_channels(image.shape):
        image = np.where(np.isnan(image).any(axis=-1, keepdims=True), _UNKNOWN_RGB, image)
    ax.imshow(image, _GREY_COLORMAP, vmin=0, vmax=1, **options)


def before_after(before: ArrayLike, after: ArrayLike, ax: Axes | None = None) -> Axes:
    """`before` and `after` side by side, both in the range of the second; or two signals, one over the other."""
    if np.shape(before) != np.shape(after):
        raise ValueError(f"before has shape {np.shape(before)}, but after has shape {np.shape(after)}")
    left = _read_middle_plane(before, "before")
    right = _read_middle_plane(after, "after")
    ax = _get_or_create_axes(ax, (10, 5.4))
    if left.ndim == 1:
        ax.plot(left, "0.7", label="before")
        ax.plot(right, "C0", label="after")
        ax.legend()
        return ax
    width = left.shape[1]
    reference = left if np.isnan(right).all() else right
    separator = np.ones_like(left[:, : width // 50 + 1])
    panels = [_scale_to_unit_range(left, reference), separator, _scale_to_unit_range(right, reference)]
    _draw_image(ax, np.hstack(panels))
    _hide_frame(ax, "").set_xticks([width / 2, separator.shape[1] + 1.5 * width], ["before", "after"], size="large")
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    return ax


def _select_visible_axes(codes: Codes) -> tuple[tuple[int, ...], dict[int, int]]:
    """The one or two image axes that are drawn, and the index of the middle plane along each hidden axis."""
    shape = codes.shape[1:]
    layout = read_axes(shape, len(shape) - len(codes.channel_axis), codes.channel_axis, "codes")
    drawn_axes = layout.spatial_axes[-2:]
    has_colour = len(drawn_axes) == 2 and layout.channel_axis == len(shape) - 1 and has_trailing_channels(shape)
    visible_axes = (*drawn_axes, layout.channel_axis) if has_colour else drawn_axes
    return drawn_axes, {axis: length // 2 for axis, length in enumerate(shape) if axis not in visible_axes}


def codes(
    codes: Codes | EncodeResult, image: ArrayLike | None = None, ax: Axes | None = None, *, most: int = 5000
) -> Axes:
    """The `most` largest codes as markers over their image. Colour shows the filter, and area the magnitude.

    The image of an `EncodeResult` is by default its reconstruction. Colour channels on the last axis
    are drawn together; of a stack or a volume, the middle plane is drawn.
    """
    if isinstance(codes, EncodeResult):
        image = codes.reconstruct() if image is None else image
        codes = codes.codes
    if not isinstance(codes, Codes):
        raise TypeError(f"codes must be Codes or an EncodeResult, not {type(codes).__name__}")
    max_marker_count = _checks.check_integer(most, "most")
    filter_count = codes.shape[0]
    shape = codes.shape[1:]
    if image is not None and codes.bank_channel_axis is not None and np.ndim(image) == len(shape) + 1:
        image = _checks.as_image_array(image, "image").mean(axis=codes.bank_channel_axis)  # the maps lack that axis
    if image is not None and np.shape(image) != shape:
        raise ValueError(f"image has shape {np.shape(image)}, but the codes are for shape {shape}")

    drawn_axes, plane_indices = _select_visible_axes(codes)
    background = None
    if image is not None:
        plane = tuple(plane_indices.get(axis, slice(None)) for axis in range(len(shape)))
        samples = _drop_alpha(_read_samples(image, "image", plane))
        background = _scale_to_unit_range(samples, samples)

    coordinates = np.unravel_index(codes.positions, shape)
    is_visible = np.ones(codes.nnz, bool)
    for axis, index in plane_indices.items():
        is_visible &= coordinates[axis] == index
    magnitudes = np.abs(codes.values, dtype=float)
    selected = np.flatnonzero(is_visible)[np.argsort(magnitudes[is_visible])[-max_marker_count:]]
    marker_style: dict[str, Any] = {
        "s": 40 * (magnitudes[selected] / magnitudes.max(initial=0)),
        "c": codes.filters[selected],
        "linewidths": 0,
        "cmap": "turbo",
        "vmin": 0,
        "vmax": max(filter_count - 1, 1),
    }
    title = f"{codes.nnz:,} non-zero codes"
    if len(selected) < codes.nnz:
        title += f", of which {len(selected):,} are drawn"

    if len(drawn_axes) == 1:
        ax = _get_or_create_axes(ax, (9, 4))
        ax.scatter(coordinates[drawn_axes[0]][selected], codes.filters[selected], **marker_style)
        if background is not None:  # below the first filter's row
            ax.plot(max(filter_count / 2, 1) * (background - 1) - 1, "0.4", linewidth=0.7)
        filter_ticks = range(0, filter_count, math.ceil(filter_count / 12))
        ax.set(title=title, xlabel="sample", ylabel="filter", yticks=filter_ticks)
        return ax
    row_axis, column_axis = drawn_axes
    ax = _get_or_create_axes(ax, (7, 6.4))
    if background is not None:
        _draw_image(ax, background, alpha=0.6)
    ax.scatter(coordinates[column_axis][selected], coordinates[row_axis][selected], **marker_style)
    ax.set(xlim=(-0.5, shape[column_axis] - 0.5), ylim=(shape[row_axis] - 0.5, -0.5), aspect=1)
    ax.set(title=title, xticks=[], yticks=[])
    return ax


def events(
    codes: Codes | EncodeResult,
    signal: ArrayLike | None = None,
    ax: Axes | None = None,
    *,
    start: int = 0,
    stop: int | None = None,
    sampling_rate: float | None = None,
) -> Axes:
    """The events in the `codes` of one recording, from sample `start` to `stop`, as coloured lines over its trace.

    The `signal` of an `EncodeResult` is by default the one that was coded. Of more than 16 channels, those that
    vary most are drawn. With a `sampling_rate` in hertz, time is in seconds.
    """
    if isinstance(codes, EncodeResult):
        if signal is None:
            signal = codes.reconstruct() if codes.image is None else codes.image
        codes = codes.codes
    if not isinstance(codes, Codes):
        raise TypeError(f"codes must be Codes or an EncodeResult, not {type(codes).__name__}")
    if len(codes.shape) != 2:
        raise ValueError(
            f"codes must be those of one recording, not of shape {codes.shape}; select one, as in codes[:, 0]"
        )
    filter_count, length = codes.shape
    start, stop, _ = slice(start, stop).indices(length)
    if start >= stop:
        raise ValueError(f"start={start} and stop={stop} select none of the {length} samples")
    period = 1 if sampling_rate is None else 1 / _checks.check_number(sampling_rate, "sampling_rate")
    traces = np.empty((0, stop - start))
    if signal is not None:
        shape = np.shape(signal)
        is_time_first = shape[:1] == (length,) and (len(shape) == 1 or codes.bank_channel_axis != 0)
        if len(shape) not in (1, 2) or not (is_time_first or shape[-1] == length):
            raise ValueError(f"signal has shape {shape}, but the codes are for {length} samples")
        index = (slice(start, stop),) if is_time_first else (slice(None), slice(start, stop))
        samples = _read_samples(signal, "signal", index)
        traces = np.atleast_2d(samples.T if is_time_first else samples)
    minima = np.fmin.reduce(traces, axis=1, keepdims=True)
    ranges = np.fmax.reduce(traces, axis=1, keepdims=True) - minima
    channels = np.sort(np.argsort(-ranges[:, 0])[:_MAX_TRACE_COUNT])

    ax = _get_or_create_axes(ax, (10, 3 + 0.25 * len(channels)))
    for row, trace in enumerate(_scale_rows((traces - minima - ranges / 2)[channels])):
        ax.plot(period * np.arange(start, stop), trace - row, "0.25", linewidth=0.7)
    table = codes.find_events()
    table = table[(start <= table["axis_0"]) & (table["axis_0"] < stop)]
    for index in np.unique(table["filter"]).tolist():
        times = period * table["axis_0"][table["filter"] == index]
        ax.vlines(times, 0, 1, f"C{index}", transform=ax.get_xaxis_transform(), alpha=0.6, label=f"filter {index}")
    if len(table):
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), ncols=math.ceil(filter_count / 16))
    ax.set_yticks(-np.arange(len(channels)), list(map(str, channels)))
    ax.set(title=f"{len(table):,} events", xlabel="sample" if sampling_rate is None else "seconds", ylabel="channel")
    ax.set_xlim(period * (start - 0.5), period * (stop - 0.5))
    return ax


def convergence(result: Any, ax: Axes | None = None, *, x: str = "n_iter", y: str = "objective", **style: Any) -> Axes:
    """The history in a `result` of `encode` or `learn`, or the error of `fit_chain` in each sweep.

    `x` is "n_iter" or "seconds", and `y` "objective" or "gap". `style` is passed to `Axes.plot`.
    """
    history = getattr(result, "history", None)
    if not isinstance(history, np.ndarray):
        raise TypeError(f"result must be that of encode, learn or fit_chain, not {type(result).__name__}")
    _checks.check_choice(x, "x", ("n_iter", "seconds"))
    _checks.check_choice(y, "y", ("objective", "gap"))
    ax = _get_or_create_axes(ax, (6, 4))
    if history.dtype.names:
        values = history[y]
        is_logarithmic = y == "gap"
        ax.plot(history[x], values, **style)
        ax.set(xlabel="iteration" if x == "n_iter" else x, ylabel=y)
    else:
        values = history
        is_logarithmic = True
        ax.plot(np.arange(len(values)) + 1, values, **style)
        ax.set(xlabel="sweep", ylabel="relative error")
    ax.set_yscale("log" if is_logarithmic and (values > 0).any() else "linear")
    if x == "n_iter":
        ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    return ax
