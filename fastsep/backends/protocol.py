"""What solvers, learners and banks may ask of a back end, and the records that cross that boundary.

A *stack* is an array of shape `(image_count, *spatial_shape)`. For filters with channels, each image, with its
weights and its residual, is `(C, *spatial_shape)`, and its maps stay `(K, *spatial_shape)`. Images, maps and codes
are arrays of the back end's `array_namespace`; filters, schedules and statistics are NumPy arrays on the host.
Tiles, key packing and list growth are private to each back end. A case that a back end lacks raises in `create_*`.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.filter_structure import FilterStructure
from fastsep.penalties.regularizer import Regularizer

# Within these limits, a filter index and a position in a tile fit one 64-bit key.
MAX_FILTER_COUNT = 1 << 20
MAX_FILTER_SIZE = (256, 2048, 1 << 18)
MAX_SWEEP_COUNT = 6

# The work of one iteration of a working set, with one record for each image.
SCHEDULE = np.dtype(
    [
        ("lam", np.float64),  # of the sweeps
        ("scan_lam", np.float64),  # the correlation that a code must exceed for a scan to list it
        ("skip_threshold", np.float64),  # a tile whose peak correlation is at most this has no violation
        ("sweep_count", np.int64),  # from 0 to MAX_SWEEP_COUNT
        ("epoch_count", np.int64),  # coordinate steps on each listed code in one sweep
        ("relaxation", np.float64),  # the factor on each coordinate step
        ("momentum", np.float64),  # the fraction of a code's last change that a sweep starts by repeating
        ("is_correction", np.bool_),  # whether the sweep penalises the change of each code instead of its value
    ],
    align=True,
)

# The state of a working set, with one record for each image. With weights w, residual r and target b as below. A
# regularizer's `Quadratic` counts as stacked data: it adds u^T Q u to the first field, and -Q u to the correlations.
IMAGE_STATISTICS = np.dtype(
    [
        ("squared_residual", np.float64),  # sum(w r^2)
        ("residual_dot_target", np.float64),  # sum(w r b)
        ("penalty_value", np.float64),  # of the regularizer, at its own lam
        ("peak_correlation", np.float64),  # the largest |D^T w r| over its l1 weight; lam + |D^T w r| if that is 0
        ("listed_count", np.int64),  # codes in the working set
        ("pixel_count", np.int64),  # of one channel
    ],
    align=True,
)


class WeightedImages(NamedTuple):
    """A stack, or a list of images of any shapes, with the weight of each pixel's squared error."""

    images: Array | Sequence[Array]
    weights: Array | Sequence[Array] | None = None


class ImageSummary(NamedTuple):
    """Of each image of a stack, on the host."""

    extrema: Array  # (image_count, 2): the minimum and the maximum; NaN if the image holds one
    samples: Array  # (image_count, sample_count): the pixels at `get_sample_positions`


class SparseCodes(NamedTuple):
    """Non-zero codes in any order. `positions` index the concatenation of the flattened images."""

    filters: Array
    positions: Array
    values: Array


class FilterGradient(NamedTuple):
    negative_gradient: Array  # of the data term, in the shape of the dense filters
    map_energies: Array  # (K,): the squared norm of each filter's codes


class DenseMaps(NamedTuple):
    """The `(K, *shape)` operands of a proximal step. `output` may be `current`."""

    current: Array
    auxiliary: Array
    output: Array


class Combination(NamedTuple):
    """The coefficients of a linear combination of the operands of a proximal step."""

    current: float = 0.0
    auxiliary: float = 0.0
    correlation: float = 0.0


class ProximalStep(NamedTuple):
    """`output = prox(argument, step_size)`. `reference` is a second combination, which is only measured."""

    argument: Combination
    reference: Combination
    step_size: float
    peak_gain: float = 1.0  # the positive factor on the correlations in `peak_correlation`
    stores_argument: bool = False  # whether `argument` replaces the auxiliary maps


class StepStatistics(NamedTuple):
    """Sums and maxima over all maps of a proximal step."""

    squared_distance_to_reference: float
    squared_distance_to_current: float
    squared_distance_to_argument: float
    squared_reference: float
    squared_output: float
    penalty_value: float  # of the output, with the ridge
    peak_correlation: float  # as in IMAGE_STATISTICS, with the ridge's gradient at `reference`
    max_distance_to_reference: float


class FilteringJob(NamedTuple):
    """The outputs at `start + index * stride` of `correlate_images`, for each index below `output_shape`."""

    stack_shape: Shape  # without channels
    mode: str
    flip_filters: bool
    method: str  # "auto", "direct" or "fft"
    start: Shape
    stride: Shape
    output_shape: Shape


def create_full_job(stack_shape: Shape, mode: str, flip_filters: bool, method: str = "direct") -> FilteringJob:
    """The job with an output at every pixel."""
    ndim = len(stack_shape) - 1
    return FilteringJob(stack_shape, mode, flip_filters, method, (0,) * ndim, (1,) * ndim, stack_shape[1:])


class PlannedFiltering(NamedTuple):
    seconds: float  # an estimate for one thread
    run: Callable[[Array, Array], object]  # from a finite stack into contiguous `(K, image_count, *output_shape)` maps
    checks_finite: bool = False  # whether `run` takes any stack, and returns whether that was finite
    # As `run`, but each two filters are the parts of a complex one, into complex maps. It may decline with False.
    run_complex: Callable[[Array, Array], bool] | None = None


class PlannedSynthesis(NamedTuple):
    seconds: float
    run: Callable[[], Array]  # the stack, which is not finite if the maps are not


class ConvolutionOperator(Protocol):
    """The operator D of one bank in one dtype. A filter's origin is ndimage's, and so are the modes."""

    size: Shape
    dtype: np.dtype
    channel_count: int | None

    def correlate_images(self, stack: Array, mode: str, out: Array, *, flip_filters: bool) -> None:
        """Fill the contiguous `(K, image_count, *spatial_shape)` with D^T, or convolve if `flip_filters`."""

    def synthesize_maps(self, maps: Array, mode: str) -> Array:
        """D of `(K, *spatial_shape)` or `(K, image_count, *spatial_shape)` maps."""

    def synthesize_codes(self, codes: SparseCodes, stack_shape: Shape, boundary: str) -> Array:
        """D of sparse codes for a `stack_shape` without channels, as a stack that need not be contiguous."""

    def compute_power_spectrum(self, grid_shape: Shape) -> Array:
        """The sum of the squared spectra of all filters and channels, on the half grid of a real DFT."""

    def apply_proximal_step(
        self,
        image: Array,
        boundary: str,
        maps: DenseMaps | None,
        step: ProximalStep,
        regularizer: Regularizer,
        support: Shape,
    ) -> StepStatistics:
        """Take a step whose correlations are D^T `image`. Without `maps`, only `peak_correlation` is computed.

        Codes outside the leading box `support` stay zero. Of the regularizer's added terms it takes only a ridge,
        which needs `maps`.
        """


class PlanningOperator(ConvolutionOperator, Protocol):
    """An operator with strides and an FFT, and a cost model to choose a method. The CPU's operators are such."""

    def plan_filtering(self, job: FilteringJob) -> PlannedFiltering: ...

    def plan_synthesis(self, maps: Array, mode: str, method: str) -> PlannedSynthesis:
        """For `(K, image_count, *spatial_shape)` maps, whose density enters the estimate."""


type TileBatch = Any  # a subset of the tiles, which only the working set that made it can read


class WorkingSet(Protocol):
    """The codes of some images that are non-zero or about to be, with their weighted residual w (b - D u).

    A method that returns None may only enqueue its work. Without a `batch`, a method acts on all tiles.
    """

    tile_count: int

    def partition_tiles(self, batch_count: int, image_offsets: Sequence[int]) -> list[TileBatch]:
        """Tile `t` of image `i` goes to batch `(image_offsets[i] + t) % batch_count`.

        A working set that cannot update a part of its residual returns one batch.
        """

    def estimate_break_even_density(self, epoch_count: int) -> float:
        """The listed codes a pixel at which a sweep takes as long as a scan."""

    def scan_residual(self, schedule: Array, batch: TileBatch | None = None) -> None:
        """Update the statistics, and list the local peaks of the correlations above `scan_lam` with the value zero."""

    def measure_residual(self, batch: TileBatch | None = None) -> None:
        """Update the statistics, all but `peak_correlation`."""

    def sweep_codes(self, schedule: Array, batch: TileBatch | None = None) -> None:
        """Coordinate descent on the listed codes; those that end at zero leave the list.

        Tiles without a violation may be skipped, and get no momentum. A correction sweep starts each code's
        change from zero, so it only reduces the correlations that exceed `lam`.
        """

    def get_statistics(self) -> Array:
        """`IMAGE_STATISTICS` as last scanned or measured, with the current `listed_count`. It synchronises."""

    def set_operator(self, operator: ConvolutionOperator) -> None:
        """Use other filters of the same size; after separable ones with channels, only such.

        Call `recompute_residual` or `update_residual` next.
        """

    def set_target(self, images: Array | Sequence[Array]) -> None:
        """Replace the images by others of the same shapes. The codes and the weights stay, and the residual follows."""

    def recompute_residual(self) -> None:
        """Compute the residual from the target and the codes."""

    def update_residual(self, filter_change: Array, batch: TileBatch | None = None) -> None:
        """Subtract from the residual the synthesis of a batch's codes with these dense filters."""

    def compute_filter_gradient(self, batch: TileBatch | None = None) -> FilterGradient:
        """From the codes of a batch and the current residual, in float64.

        For separable filters, it may lack components that are orthogonal to every change of their factors.
        """

    def get_codes(self) -> SparseCodes: ...

    def set_codes(self, codes: SparseCodes) -> None:
        """Replace the codes, whose indices must be in range. The residual stays."""

    def shift_codes(self, is_dropped: Array, shifts: Array) -> None:
        """Drop the codes of the marked filters, and move the others by minus their filter's `(K, ndim)` shift.

        A code that would leave its tile may be dropped too. The residual stays.
        """

    def get_residuals(self) -> list[Array]:
        """The weighted residual of each image; these may be views."""

    def set_residuals(self, residuals: Sequence[Array]) -> None: ...


class ShiftableWorkingSet(WorkingSet, Protocol):
    """A working set for `backends.common.augmented_lagrangian`. The CPU's tiled ones are such."""

    def shift_target(self, fractions: Array, damping: float) -> Array:
        """Move each image's shift by `damping` of the way to this fraction of the residual, w (b + shift - D u).

        A fraction of zero clears the shift, as it is at first, and a negative one keeps it. `residual_dot_target`
        stays the product with b. Returns each image's sum(w (b - D u)^2).
        """


class FftPlan(Protocol):
    def compute_fft(self, signal: Array) -> Array:
        """The real DFT, in a buffer that is valid until the plan's next use."""

    def compute_inverse_fft(self, spectrum: Array) -> Array:
        """The inverse of `compute_fft`, as a new array."""


class Backend(Protocol):
    name: str
    array_namespace: ModuleType

    def create_operator(self, filters: FilterStructure, size: Shape, dtype: np.dtype) -> ConvolutionOperator: ...

    def create_working_set(
        self, operator: ConvolutionOperator, data: WeightedImages, boundary: str, regularizer: Regularizer
    ) -> WorkingSet:
        """With no codes listed, in the dtype of the operator."""

    def compute_lowpass(self, stack: Array, smoothing_weight: float, weights: Array | None) -> Array:
        """The Tikhonov low-pass part of each image."""

    def get_fft_plan(self, shape: Shape, dtype: np.dtype) -> FftPlan: ...

    def get_fast_shape(self, shape: Shape) -> Shape:
        """The smallest shape from this one on for which the FFT is fast."""

    def allocate_maps(self, shape: Shape, dtype: np.dtype) -> Array:
        """Zeros, aligned for `apply_proximal_step`."""

    def require_memory(self, size: float, job: str) -> None:
        """Raise a `MemoryError` that names the `job`, unless `size` more bytes of arrays fit."""

    def to_device(self, array: Array) -> Array:
        """A NumPy array of real numbers, or one of this back end, as the latter. It may share its memory."""

    def to_host(self, array: Array) -> Array:
        """The array as a NumPy array, which may share its memory."""

    def summarize_images(self, stack: Array) -> ImageSummary:
        """For a contiguous stack of floats."""

    def is_finite(self, array: Array) -> bool: ...

    def subtract_arrays(self, first: Array, second: Array) -> Array: ...

    def compute_inner_product(self, first: Array, second: Array, weights: Array | None = None) -> float:
        """The weighted inner product of arrays of one shape, accumulated in float64."""

    def compute_squared_norms(self, stack: Array, weights: Array | None = None) -> Array:
        """The inner product of each image with itself, on the host."""

    def find_nonzero_indices(self, array: Array) -> Array:
        """As `numpy.flatnonzero`."""

    def map_parallel[T](self, function: Callable[[int], T], count: int) -> list[T]:
        """`function(index)` for each index below `count`; the calls may run concurrently."""
