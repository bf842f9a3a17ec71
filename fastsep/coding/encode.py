"""`encode`: checks its arguments, runs a solver and builds the result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastsep import _checks
from fastsep._arrays import copy_gpu_array_to_host
from fastsep._axes import AxisLayout, ChannelAxis
from fastsep._monitor import Callback, Monitor
from fastsep._result import Result
from fastsep._stores import check_real_store, is_array_store, load_image, unwrap_xarray
from fastsep._types import Array, PathLike
from fastsep.backends.common.workers import limit_workers
from fastsep.backends.device_scope import DeviceScope
from fastsep.backends.protocol import SparseCodes
from fastsep.banks.base import Bank, check_bank
from fastsep.banks.chunked_synthesis import add_in_place
from fastsep.banks.codes import Codes
from fastsep.banks.encoded_image import EncodedImage
from fastsep.coding.chunked.solve import ChunkedArguments, needs_chunks, solve_in_chunks
from fastsep.coding.formulations.base import EncodeArguments, Formulation, Lams, Solution
from fastsep.coding.formulations.selection import select_formulation
from fastsep.coding.problem import create_problem
from fastsep.coding.solvers.base import MIN_COLD_ITERATIONS, run_solver
from fastsep.coding.target import Lowpass, resolve_lowpass, restore_units, uses_baseline
from fastsep.penalties.additive import CodeLayout
from fastsep.penalties.penalty_sum import PenaltyLike, read_penalty


@dataclass(frozen=True, eq=False, repr=False)
class EncodeResult(Result):
    """What `encode` returns.

    Attributes
    ----------
    codes : Codes
        The non-zero coefficients.
    lam : float
        The weight of the penalty that was used; see also `channel_lams`. Under `max_residual` or `max_l1`,
        the value that gives these codes, and the median of several channels.
    objective : float
        The value of the problem that `encode` states, summed over channels.
    gap : float
        The relative duality gap, the largest of any channel: the optimum is at least
        ``(1 - gap) * objective``.
    converged : bool
        Whether `gap` is at most `tol`.
    n_iter : int
        The number of iterations. In chunks, a pass counts as many as its slowest chunk took.
    history : numpy.recarray
        A `Step` for each iteration; in chunks, for each pass.
    low : array or None
        The smooth part that was set aside. In chunks it maps a temporary file, or is a lazy Dask array.
    bank, boundary
        As passed.
    channel_lams : array or None
        If the channels have different values of lam, that of each, in an array that broadcasts to a map.
    image : array or None
        A copy of what was coded, for `residual`; of an array store that was coded in chunks, the store itself.
    measurement_residual : array or None
        With an `operator`, `residual`; `image` is then None.
    """

    codes: Codes
    lam: float
    objective: float
    gap: float
    converged: bool
    n_iter: int
    history: np.recarray = field(repr=False)
    low: Array | None = field(repr=False)
    bank: Bank = field(repr=False)
    boundary: str = field(repr=False)
    channel_lams: Array | None = field(default=None, repr=False)
    image: Any = field(default=None, repr=False)
    measurement_residual: Array | None = field(default=None, repr=False)

    def to_encoded_image(self) -> EncodedImage:
        """The parts of this result that describe the image.

        :meta private:
        """
        return EncodedImage(self.codes, self.bank, self.boundary, self.low, self.lam)

    def reconstruct(self, *, region: Any = None, out: Any = None, workers: int | None = None) -> Array:
        """The image that the codes describe, with its smooth part.

        `region`, a tuple of slices such as ``np.s_[:100, 50:80]``, gives that part of it from the codes that reach
        there. `out` takes floats: an array, or a memmap, Zarr or HDF5 array, which is written in chunks.
        """
        return self.to_encoded_image().reconstruct(region=region, out=out, workers=workers)

    @cached_property
    def residual(self) -> Array:
        """The image minus its reconstruction, computed on first use; NaN where the image is NaN or masked.

        With an `operator`, the measurements minus those of the reconstruction.
        """
        if self.measurement_residual is not None:
            return self.measurement_residual
        if self.image is None:
            raise AttributeError("this result was pickled without its image; subtract reconstruct() from the image")
        residual = self.reconstruct()
        residual *= -1
        add_in_place(residual, load_image(self.image) if is_array_store(self.image) else self.image)
        return residual

    def save(self, path: PathLike) -> None:
        """Write the codes, the bank, the boundary and the smooth part to an `.npz` file at exactly this path.

        `fastsep.load` reads it as an `EncodedImage`, and ``fastsep decode`` turns it into an image file.
        """
        self.to_encoded_image().save(path)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no array on a GPU, as that of the codes does, and no store as its `image`."""
        image = None if is_array_store(self.image) else copy_gpu_array_to_host(self.image)
        state = vars(self) | {"low": copy_gpu_array_to_host(self.low), "image": image}
        return {name: value for name, value in state.items() if name != "residual"}


def _create_result(
    solution: Solution,
    monitor: Monitor,
    bank: Bank,
    boundary: str,
    axes: AxisLayout,
    image: Any,
    measurement_residual: Array | None = None,
) -> EncodeResult:
    lams = solution.lams
    lams_shape = [1 if axis in axes.spatial_axes else length for axis, length in enumerate(axes.shape)]
    return EncodeResult(
        codes=solution.codes,
        lam=lams.typical,
        objective=float(solution.certificate.objective),
        gap=float(solution.certificate.gap),
        converged=monitor.converged,
        n_iter=monitor.steps[-1].n_iter if monitor.steps else 0,
        history=monitor.history,
        low=solution.low,
        bank=bank,
        boundary=boundary,
        channel_lams=None if lams.per_image is None else lams.per_image.reshape(lams_shape),
        image=image,
        measurement_residual=measurement_residual,
    )


def _check_l1_weights(value: ArrayLike | None, n_filters: int, axes: AxisLayout, scope: DeviceScope) -> Array | None:
    if value is None:
        return None
    weights = _checks.as_non_negative_array(scope.import_array(value), "l1_weights", allow_gpu=True)
    if weights.ndim == 1:
        weights = weights.reshape(-1, *(1,) * len(axes.shape))
    return scope.backend.to_device(_checks.check_broadcastable(weights, (n_filters, *axes.shape), "l1_weights"))


def _stack_initial_codes(
    init: Codes | ArrayLike, n_filters: int, axes: AxisLayout, positive: bool, scope: DeviceScope
) -> SparseCodes:
    if not isinstance(init, Codes):
        init = _checks.check_finite(_checks.as_real_array(scope.import_array(init), "init", allow_gpu=True), "init")
    if init.shape != (n_filters, *axes.shape):
        raise ValueError(f"init has shape {init.shape}, but the codes have shape {(n_filters, *axes.shape)}")
    codes = (init if isinstance(init, Codes) else Codes.from_dense(init)).to_stack_codes(axes, scope)
    return SparseCodes(*(array[codes.values > 0] for array in codes)) if positive else codes


def encode(
    image: ArrayLike,
    bank: Bank,
    lam: float | None = None,
    *,
    max_residual: float | None = None,
    max_l1: float | None = None,
    loss: str = "squared",
    operator: Any = None,
    shape: int | Sequence[int] | None = None,
    solver: str = "auto",
    boundary: str = "constant",
    lowpass: Lowpass = "auto",
    tol: float = 0.05,
    max_iter: int = 1000,
    weights: ArrayLike | None = None,
    l1_weights: ArrayLike | None = None,
    positive: bool = False,
    penalty: PenaltyLike = None,
    garrote: float = 0.0,
    step: str | None = None,
    rho: float | None = None,
    relaxation: float | None = None,
    init: EncodeResult | Codes | ArrayLike | None = None,
    channel_axis: ChannelAxis = None,
    workers: int | None = None,
    device: str | None = None,
    progress: bool = False,
    callback: Callback | None = None,
) -> EncodeResult:
    """Find the sparse codes ``u`` of a signal, image or volume. They minimise::

        1/2 sum(weights * (sum_k d_k * u_k - b)^2) + lam * sum(l1_weights * |u|) + penalty(u)

    where ``b`` is the image less its smooth part. With the residual ``r = sum_k d_k * u_k - b`` and
    ``|u|_1 = sum(l1_weights * |u|)``, one of four arguments may change that problem to::

        max_residual=eps   |u|_1                     subject to sqrt(sum(weights * r^2)) <= eps
        max_l1=gamma       1/2 sum(weights * r^2)    subject to |u|_1 <= gamma
        loss="absolute"    sum(weights * |r|) + lam * |u|_1 + penalty(u)
        operator=A         1/2 sum(weights * (A (low + sum_k d_k * u_k) - image)^2) + lam * |u|_1 + penalty(u)

    Parameters
    ----------
    image : array
        In any units. NaN and masked pixels are unknown. The codes are float64 for float64 and for
        integers above 2^24, and float32 for all else. A large memmap, or Zarr, HDF5 or Dask array, is coded
        chunk by chunk to the same certificate; for Dask, on the current scheduler.
    bank : Bank
        The filters ``d``, used as they are.
    lam : float, optional
        In the image's units; larger is sparser. By default 1.5 times the root mean square of ``b``,
        without outliers and large flat areas, times the median norm of the filters. A channel of
        another scale than the rest then gets a value of its own. For a recording, which is a signal
        with filters of 16 taps or more, it is also above the noise and a quarter of the median event.
    max_residual, max_l1 : float, optional
        Instead of `lam`, and for each channel that is solved on its own. The result satisfies the constraint.
    loss : {"squared", "absolute"}
        The absolute loss ignores impulses, and so does its smooth part. Its `lam` has no units, and is
        by default twice the median norm of the filters.
    operator : LinearOperator or matrix, optional
        Of SciPy or PyLops, from the flattened image to the flattened measurements. The first argument and `weights`
        then belong to the measurements, `reconstruct` gives the image, and the default `lam` follows the noise.
    shape : tuple of int, optional
        With `operator`: the shape of that image, with its channels; `channel_axis` counts its axes.
    solver : {"auto", "working-set", "fista", "ista", "admm"}
        The algorithm. "auto" is "working-set", which is the fastest and stores no dense maps,
        unless an option below belongs to another.
    boundary : {"constant", "wrap"}
        Whether the maps are zero outside the image, or periodic as in SPORCO.
    lowpass : "auto", float or None
        The Tikhonov weight of the smooth part, which `reconstruct` adds back. "auto" follows the
        filters' size, and is 5 for images and up to 16 taps a side. None codes it all. For a recording,
        "auto" is a baseline that ignores the events, and the whole of any channel that holds only strong noise.
    tol : float
        The relative duality gap at which to stop. It is a worst-case bound: at the default, the
        objective is usually within 0.1% of the optimum. With 0, exactly `max_iter` iterations run.
        From 0.01 on, a recording's nearby codes of one filter are merged where the gap allows it.
    max_iter : int
        Reaching it gives a `ConvergenceWarning`, unless `tol` is 0.
    weights : array, optional
        Of each pixel's squared error, for all channels alike or for each. A pixel of weight zero
        is unknown, and may hold NaN.
    l1_weights : array, optional
        One for each filter, or an array that broadcasts to ``(K, *image.shape)``.
    positive : bool
        Allow no negative codes.
    penalty : object or list, optional
        `ElasticNet`, `Joint` or `SmoothMaps` of `fastsep.penalties`, an object with the methods
        ``compute_value(maps)`` and ``apply_prox(maps, step)`` in NumPy, or a list of those, which is their sum.
        `Garrote` replaces ``lam * |u|``. It has no dual, nor has your own object, so `tol` and `gap`
        are then the largest move of a code in an iteration, over step times the penalty's slope.
    garrote : float
        Short for ``penalty=fastsep.penalties.Garrote(garrote)``, which shrinks large codes less.
    step : {"niht", "fixed"}, optional
        For "fista" and "ista": the safeguarded NIHT step, which is the default, or 1/L.
    rho, relaxation : float, optional
        For "admm": a fixed rho instead of the adaptive one, and the over-relaxation (1.85).
    init : Codes, EncodeResult or array, optional
        Codes to start from.
    channel_axis : int or tuple of int, optional
        The axes of colours or of a stack. Each channel is solved on its own, unless the bank has channels:
        those lie along the last of these axes, and share one set of maps, which lacks that axis.
    workers : int, optional
        Threads, as in `scipy.fft`; by default the cores that the process may use. The result
        does not depend on it.
    device : {"cpu", "cuda"}, optional
        By default "cuda" if an argument is a CuPy array or a PyTorch tensor on a GPU, and else "cpu".
        The codes and the smooth part are arrays of the same library as `image`.
    progress : bool
        Show a progress bar.
    callback : callable, optional
        Gets a `Step` after each iteration, and may raise `StopIteration` to end the solve.

    Examples
    --------
    >>> import fastsep as fs
    >>> from skimage.data import camera
    >>> result = fs.encode(camera(), fs.pretrained())
    >>> result.converged, result.codes.shape, result.reconstruct().shape
    (True, (36, 512, 512), (512, 512))
    """
    monitor = Monitor("encode", "relative duality gap", tol, max_iter, progress, callback)
    bank = check_bank(bank)
    penalty_sum = read_penalty(penalty, garrote)
    formulation = select_formulation(
        penalty_sum,
        solver,
        monitor.tol,
        monitor.max_iter,
        {"step": step, "rho": rho, "relaxation": relaxation},
        lam=lam,
        loss=loss,
        max_residual=max_residual,
        max_l1=max_l1,
        operator=operator,
        shape=shape,
    )
    _checks.check_choice(boundary, "boundary", _checks.BOUNDARIES)
    lam = None if lam is None else _checks.check_number(lam, "lam")
    smoothing_weight = resolve_lowpass(lowpass, bank.size)
    init = init.codes if isinstance(init, EncodeResult) else init
    scope = DeviceScope(device, image, weights, l1_weights, init.values if isinstance(init, Codes) else init)
    backend = scope.backend
    penalty_sum.check_problem(len(bank), backend.name)

    image = unwrap_xarray(image)
    is_lasso = type(formulation) is Formulation and not penalty_sum.get_requirements()
    uses_working_set = solver in ("auto", "working-set") and step is None and rho is None and relaxation is None
    may_use_chunks = is_lasso and uses_working_set and backend.name == "cpu"

    with limit_workers(workers), scope, monitor:
        if may_use_chunks and needs_chunks(image, bank, l1_weights):
            image_axes = bank.read_image_axes(check_real_store(image, "image").shape, channel_axis)
            axes = image_axes.maps
            initial_codes = None if init is None else _stack_initial_codes(init, len(bank), axes, positive, scope)
            arguments = ChunkedArguments(
                image=image,
                weights=weights,
                axes=image_axes,
                bank=bank,
                boundary=boundary,
                smoothing_weight=smoothing_weight,
                uses_baseline=uses_baseline(lowpass, bank.size),
                lam=lam,
                l1_weights=_check_l1_weights(l1_weights, len(bank), axes, scope),
                positive=bool(positive),
                initial_codes=initial_codes,
                workers=workers,
            )
            return _create_result(solve_in_chunks(arguments, monitor), monitor, bank, boundary, axes, image)
        image = load_image(image) if is_array_store(image) else image
        image = _checks.as_image_array(scope.import_array(image), "image", allow_gpu=True)
        image_shape = formulation.check_inputs(image, l1_weights, backend)
        image_axes = bank.read_image_axes(image_shape, channel_axis)
        axes = image_axes.maps
        dtype = _checks.get_working_dtype(image)
        backend.require_memory(
            math.prod(image_shape) * (6 * dtype.itemsize + 6), f"coding an image of shape {image_shape}"
        )
        l1_weights = _check_l1_weights(l1_weights, len(bank), axes, scope)
        stacked_l1_weights = None if l1_weights is None else axes.to_stack(l1_weights)
        initial_codes = None if init is None else _stack_initial_codes(init, len(bank), axes, positive, scope)
        weights = scope.import_array(weights)
        request = EncodeArguments(
            image,
            image_axes,
            dtype,
            bank,
            boundary,
            smoothing_weight,
            weights,
            backend,
            uses_baseline(lowpass, bank.size),
        )
        target = formulation.prepare_target(request)
        scale = target.scale
        lams = formulation.compute_default_lams(request, target) if lam is None else Lams(lam)
        if lams.per_image is not None:  # they enter as l1 weights
            relative_lams = backend.to_device((lams.per_image / lams.typical).reshape(1, -1, *(1,) * bank.ndim))
            stacked_l1_weights = relative_lams if stacked_l1_weights is None else stacked_l1_weights * relative_lams
        if initial_codes is not None and scale != 1:
            initial_codes = initial_codes._replace(values=initial_codes.values.astype(np.float64) / scale)

        layout = CodeLayout(len(bank), image_axes, scale)
        regularizer = penalty_sum.create_regularizer(lams.typical, layout, stacked_l1_weights, bool(positive))
        problem = create_problem(target, image_axes, bank, boundary, regularizer, backend)
        algorithm = formulation.create_solver(problem, initial_codes, scale)
        low = None
        if target.low is not None:
            low = scope.export_array(image_axes.image.from_stack(restore_units(target.low, scale, dtype)))
        del target, problem  # the working set has its own copy
        certificate = run_solver(algorithm, monitor, MIN_COLD_ITERATIONS if initial_codes is None else 0, scale)
        stack_codes = algorithm.get_codes()
        stack_codes = stack_codes._replace(values=restore_units(stack_codes.values, scale, dtype))
        codes = Codes.from_stack_codes(len(bank), image_axes, stack_codes, scope)
        del algorithm  # so that the copy of the image does not raise the peak memory
        measurement_residual = None
        if operator is not None:
            reconstruction = EncodedImage(codes, bank, boundary, low, lams.typical).reconstruct()
            measurements = formulation.apply_operator(reconstruction).reshape(image.shape)
            measurement_residual = (image - measurements).astype(dtype)
        image_copy = None if operator is not None else scope.export_array(image.copy("K"))
    solution = Solution(codes, low, formulation.get_final_lams(lams), certificate)
    return _create_result(solution, monitor, bank, boundary, axes, image_copy, measurement_residual)
