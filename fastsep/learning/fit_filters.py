"""`fit_filters`: the filter update alone, for codes that are given."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastsep import _checks
from fastsep._axes import ChannelAxis, ImageAxes, read_axes
from fastsep._monitor import Callback, Monitor
from fastsep._types import Array, Shape
from fastsep.backends import get_backend
from fastsep.backends.common.workers import limit_workers
from fastsep.backends.device_scope import DeviceScope
from fastsep.backends.protocol import SparseCodes, WeightedImages
from fastsep.banks.base import Bank, check_bank, check_dimensions
from fastsep.banks.code_arrays import concatenate_image_codes
from fastsep.banks.codes import Codes
from fastsep.banks.dense import DenseBank
from fastsep.coding.default_lam import compute_default_lam, compute_robust_moments
from fastsep.coding.encode import EncodeResult
from fastsep.coding.target import Lowpass, Target, is_safe_in_float32, prepare_target, resolve_lowpass, uses_baseline
from fastsep.learning.constraints.taps import check_tap_constraints, check_zero_mean_is_feasible
from fastsep.learning.constraints.unit_norm import UNIT_NORM_KINDS, UnitNormProjection
from fastsep.learning.data.training_set import concatenate_targets
from fastsep.learning.learn import LearnResult
from fastsep.learning.methods.accelerated import FixedCodesUpdate
from fastsep.learning.methods.base import broadcast_to_filters, measure_relative_change
from fastsep.learning.methods.iterate import FilterIterate
from fastsep.learning.options import check_problem_options, resolve_bank_shape
from fastsep.losses import compute_objective
from fastsep.penalties.regularizer import Regularizer

type CodesLike = Codes | EncodeResult | ArrayLike


class _Example(NamedTuple):
    """An array of the caller's with its codes, whose positions index its stack."""

    name: str
    image: Array
    weights: Any
    axes: ImageAxes
    codes: SparseCodes
    filter_count: int

    @property
    def channel_count(self) -> int | None:
        return None if self.axes.maps is self.axes.image else self.axes.image.channel_count


def _read_example(
    name: str, image: Any, weights: Any, codes: CodesLike, size: int | Shape, channel_axis: ChannelAxis
) -> _Example:
    """The filters span the channels if the maps lack one axis of the image."""
    codes = codes.codes if isinstance(codes, EncodeResult) else codes
    codes = codes if isinstance(codes, Codes) else Codes.from_dense(codes)
    image = _checks.as_image_array(image, name)
    has_channels = image.ndim == len(codes.shape)
    if channel_axis is None:
        channel_axis = codes.get_image_stack_axes() if has_channels else codes.channel_axis
    ndim = image.ndim - np.size(channel_axis) if isinstance(size, int) else len(size)
    axes = read_axes(image.shape, max(ndim, 1), channel_axis, name)
    image_axes = ImageAxes(axes, axes)
    if has_channels:
        channel_count = image.shape[int(np.ravel(channel_axis)[-1])]
        axes = read_axes(image.shape, max(ndim, 1), channel_axis, name, channel_count)
        image_axes = ImageAxes(axes, axes.without_channels)
    if codes.shape[1:] != image_axes.maps.shape:
        raise ValueError(f"{name} has shape {image.shape}, which does not match its codes of shape {codes.shape}")
    with DeviceScope("cpu", codes.values) as scope:
        return _Example(name, image, weights, image_axes, codes.to_stack_codes(image_axes.maps, scope), codes.shape[0])


def _read_examples(images: Any, weights: Any, codes: Any, size: int | Shape, axis: ChannelAxis) -> list[_Example]:
    if not isinstance(codes, Iterable) or isinstance(codes, Codes | np.ndarray):
        return [_read_example("images", images, weights, codes, size, axis)]
    images = list(images)
    codes = list(codes)
    if not images or len(images) != len(codes):
        raise ValueError(f"images has {len(images)} entries and codes {len(codes)}; each image needs its codes")
    is_stack = isinstance(weights, np.ndarray) and weights.ndim > np.ndim(images[0])
    weights = list(weights) if is_stack or isinstance(weights, list | tuple) else [weights] * len(images)
    if len(weights) != len(images):
        raise ValueError(f"weights has {len(weights)} entries for {len(images)} images")
    examples = [
        _read_example(f"images[{index}]", *arguments, size, axis)
        for index, arguments in enumerate(zip(images, weights, codes, strict=True))
    ]
    layouts = [(entry.filter_count, entry.channel_count, len(entry.axes.maps.spatial_axes)) for entry in examples]
    for example, layout in zip(examples, layouts, strict=True):
        if layout != layouts[0]:
            raise ValueError(f"{example.name} has (filters, channels, axes) = {layout}, but images[0] has {layouts[0]}")
    return examples


def _concatenate_codes(examples: Sequence[_Example]) -> SparseCodes:
    shapes = [example.axes.maps.shape for example in examples]
    return concatenate_image_codes(shapes, [example.codes for example in examples])


def _prepare_targets(
    examples: Sequence[_Example], smoothing_weight: float | None, *, has_baseline: bool
) -> tuple[list[Target], float]:
    """The targets, with their channels grouped, and their default lam."""
    backend = get_backend()
    targets = []
    moments = []
    for example in examples:
        dtype = _checks.get_working_dtype(example.image)
        axes = example.axes
        channel_count = axes.image.image_count // axes.maps.image_count
        target = prepare_target(
            example.image,
            axes.image,
            dtype,
            smoothing_weight,
            example.weights,
            example.name,
            backend,
            baseline_channel_count=channel_count if has_baseline else None,
        )
        moments.append(compute_robust_moments(target, backend).sums.reshape(axes.maps.image_count, -1, 3).sum(axis=1))
        weights = None if target.weights is None else axes.group_channels(target.weights)
        targets.append(Target(axes.group_channels(target.high), None, weights))
    return targets, compute_default_lam(np.concatenate(moments))


def fit_filters(
    images: ArrayLike | Iterable[ArrayLike],
    codes: CodesLike | Iterable[CodesLike],
    size: int | Sequence[int] | None = None,
    *,
    kind: str | None = None,
    boundary: str = "constant",
    lowpass: Lowpass = "auto",
    tol: float = 1e-5,
    max_iter: int = 1000,
    init: Bank | None = None,
    weights: ArrayLike | Sequence[ArrayLike | None] | None = None,
    zero_mean: bool = False,
    nonnegative: bool = False,
    support: ArrayLike | None = None,
    channel_axis: ChannelAxis = None,
    multichannel: bool = False,
    workers: int | None = None,
    progress: bool = False,
    callback: Callback | None = None,
) -> LearnResult:
    """Fit unit-norm filters ``d`` to given codes ``u``. They minimise::

        sum_i 1/2 sum(weights_i * (sum_k d_k * u_ik - b_i)^2)

    where ``b_i`` is an image less its smooth part. That value is the result's `objective`, and its `lam`
    is the default one of the images. This is the problem of SPORCO's ``ConvCnstrMOD``.

    Parameters
    ----------
    images : list of arrays, or an array
        Signals, images or volumes, of any sizes. NaN and masked pixels are unknown.
    codes : list of Codes, or Codes
        Those of each image, or of the one array. An `EncodeResult` or dense maps will also do.
    size : int or tuple of int, optional
        Taps for all axes, or for each. By default 12, or that of `init` or `support`.
    kind : {"separable", "dense"}, optional
        By default that of `init`, or "separable".
    boundary, lowpass : optional
        As in `encode`; pass those with which the codes were found.
    tol : float
        Stop when the objective changes by less than this fraction per iteration, over five iterations.
    max_iter : int
        Reaching it gives a `ConvergenceWarning`, unless `tol` is 0.
    init : Bank, optional
        Filters to start from. A filter without any code keeps its taps, or is an impulse without `init`.
    weights, zero_mean, nonnegative, support : optional
        As in `learn`.
    channel_axis : int or tuple of int, optional
        As in `encode`; by default that of the codes.
    multichannel : bool
        Whether the filters span the channels. Codes that lack the images' channel axis imply it.
    workers, progress, callback : optional
        As in `encode`.

    Examples
    --------
    >>> import fastsep as fs
    >>> from skimage.data import camera
    >>> codes = fs.encode(camera(), fs.pretrained("separable-8")).codes
    >>> fs.fit_filters([camera()], [codes], 10, kind="dense").bank
    DenseBank(36 filters of 10x10, float32)
    """
    monitor = Monitor("fit_filters", "relative change", tol, max_iter, progress, callback)
    init = None if init is None else check_bank(init, "init")
    options = check_problem_options(kind, None, boundary, init=init, multichannel=multichannel)
    kind = _checks.check_choice(options.kind, "kind", UNIT_NORM_KINDS)
    constraints = check_tap_constraints(kind, zero_mean, nonnegative, support)
    examples = _read_examples(
        images, weights, codes, resolve_bank_shape(None, size, init, constraints.support)[1], channel_axis
    )
    channel_count = examples[0].channel_count
    filter_count, size = resolve_bank_shape(examples[0].filter_count, size, init, constraints.support)
    size = (size,) * len(examples[0].axes.maps.spatial_axes) if isinstance(size, int) else size
    if options.multichannel and channel_count is None:
        raise ValueError("filters with channels need codes without the images' channel axis, but these have it")
    if init is not None and init.n_channels != channel_count:
        raise ValueError(f"init has filters with {init.n_channels} channels, but the images have {channel_count}")
    check_dimensions(filter_count, size)
    check_zero_mean_is_feasible(constraints, math.prod(size))
    smoothing_weight = resolve_lowpass(lowpass, size)
    has_baseline = uses_baseline(lowpass, size)
    project = UnitNormProjection(kind, channel_count, constraints)
    backend = get_backend()

    with limit_workers(workers), monitor:
        targets, lam = _prepare_targets(examples, smoothing_weight, has_baseline=has_baseline)
        all_codes = _concatenate_codes(examples)
        is_safe = is_safe_in_float32(float(np.abs(all_codes.values).max(initial=0)))
        dtype = np.result_type(np.float32 if is_safe else np.float64, *{target.high.dtype for target in targets})
        data = WeightedImages(*concatenate_targets(targets, dtype, any(item.weights is not None for item in targets)))
        max_weight = 1.0 if data.weights is None else max(float(array.max()) for array in data.weights)

        channel_shape = () if channel_count is None else (channel_count,)
        zeros = DenseBank(np.zeros((filter_count, *channel_shape, *size), dtype), channel_count is not None)
        working_set = backend.create_working_set(zeros.get_operator(dtype), data, boundary, Regularizer(1.0))
        working_set.set_codes(all_codes._replace(values=all_codes.values.astype(dtype)))
        working_set.measure_residual()
        squared_norm = float(working_set.get_statistics()["squared_residual"].sum())
        if init is None:  # the correlation of each map with the images, which is the optimum if the maps are white
            correlations, energies = working_set.compute_filter_gradient()
            filters = correlations / broadcast_to_filters(
                max_weight * np.where(energies > 0, energies, 1), correlations
            )
        else:
            filters = init.to_dense()
        bank = project(filters.astype(dtype), init)

        update = FixedCodesUpdate(working_set, bank, project, max_weight, backend)
        iterate = FilterIterate.from_bank(bank)
        # The objective of an exact fit ends in rounding errors, whose relative change stays large.
        offset = math.sqrt(np.finfo(dtype).eps) * compute_objective(squared_norm, 0.0)
        objective = update.data_term
        offset_objectives: list[float] = []
        while not monitor.should_stop(len(offset_objectives), objective, measure_relative_change(offset_objectives)):
            iterate, objective = update.update_filters(iterate)
            update.record_objective(objective)
            offset_objectives.append(objective + offset)
    coding_options = {"boundary": boundary, "lowpass": "auto" if has_baseline else smoothing_weight}
    return LearnResult(
        iterate.bank, lam, objective, monitor.converged, len(monitor.steps), monitor.history, coding_options
    )
