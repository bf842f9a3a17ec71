"""`learn`: validates its arguments, runs a method until the objective converges, and builds the result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastsep import _checks
from fastsep._axes import ChannelAxis, ImageAxes, read_axes
from fastsep._loading import LoadingGuard
from fastsep._monitor import Callback, Monitor, warn_convergence
from fastsep._result import Result
from fastsep._types import Array, PathLike, Seed, Shape
from fastsep.backends.common.workers import limit_workers
from fastsep.backends.device_scope import DeviceScope
from fastsep.banks.base import Bank, check_bank, check_dimensions
from fastsep.coding.encode import EncodeResult, encode
from fastsep.coding.formulations.selection import LOSSES
from fastsep.coding.target import Lowpass, has_waveforms, resolve_lowpass, uses_baseline
from fastsep.learning.alternation import run_alternation
from fastsep.learning.checkpoint import DENSE_PHASE, MAIN_PHASE, Checkpoint
from fastsep.learning.communicator import Communicator
from fastsep.learning.constraints.chain_projection import ChainProjection, choose_tap_budget
from fastsep.learning.constraints.taps import check_tap_constraints, check_zero_mean_is_feasible
from fastsep.learning.constraints.unit_norm import UnitNormProjection
from fastsep.learning.data.preprocessing import Preprocessor, check_known_pixels
from fastsep.learning.data.source import Images, Source, compute_digest
from fastsep.learning.data.stream import Stream
from fastsep.learning.data.training_set import TrainingSet
from fastsep.learning.initialization import create_random_bank
from fastsep.learning.methods.base import Learner
from fastsep.learning.methods.selection import (
    ABSOLUTE_LOSS,
    CHAIN_KIND,
    DEFAULT_MAX_ITER,
    METHODS,
    SPATIAL_L1_WEIGHTS,
    Method,
    Requirements,
    list_suitable_methods,
)
from fastsep.learning.options import ProblemOptions, check_l1_weights, check_problem_options, resolve_bank_shape
from fastsep.learning.problem import DEFAULT_BATCH_PIXELS, DEFAULT_CG_TOL, LearningProblem, RandomStream
from fastsep.learning.recordings import choose_start
from fastsep.penalties.additive import Capability, CodeLayout
from fastsep.penalties.penalty_sum import PenaltyLike, PenaltySum, read_penalty
from fastsep.penalties.regularizer import Regularizer

_MAX_LOADED_VALUES = 1 << 26  # above which method="auto" streams files and iterators
_BYTES_PER_TAP = 600  # of all working copies of the filters


@dataclass(frozen=True, eq=False, repr=False)
class LearnResult(Result):
    """What `learn` returns.

    Attributes
    ----------
    bank : Bank
        The unit-norm filters.
    lam : float
        The weight of the penalty that was used.
    objective : float
        The sum over the images, after any attenuation, with this bank and the learner's last codes.
        Coding each image to convergence gives less: a little, once the learner has converged. For "online" it is an
        estimate from the last batches.
    converged : bool
        Whether the objective had converged to within `tol`.
    n_iter : int
        The number of iterations.
    history : numpy.recarray
        A `Step` for each iteration, whose `gap` is the relative change that is compared with `tol`.
    coding_options : dict or None
        The options of `encode` that state the learner's problem, such as `boundary` and `lowpass`.
    """

    bank: Bank
    lam: float
    objective: float
    converged: bool
    n_iter: int
    history: np.recarray = field(repr=False)
    coding_options: dict[str, Any] | None = field(default=None, repr=False)

    def encode(self, image: ArrayLike, **options: Any) -> EncodeResult:
        """`encode` with the learner's bank, `lam` and `coding_options`; `options` add to those or replace them."""
        if self.coding_options is None and not {"boundary", "lowpass"} <= options.keys():
            raise ValueError("this result was saved without its coding_options; pass boundary and lowpass")
        return encode(image, self.bank, **{"lam": self.lam, **(self.coding_options or {}), **options})


def _run_phase(
    phase: str,
    method: Method,
    problem: LearningProblem,
    data: TrainingSet | Stream,
    n_filters: int,
    init: Bank | None,
    monitor: Monitor,
    checkpoint: Checkpoint,
    has_default_tol: bool,
) -> Learner:
    def create_initial_bank() -> Bank:
        if init is None:
            return problem.initial_bank or create_random_bank(problem, n_filters, data.dtype)
        return problem.project(init.to_dense().astype(data.dtype), init)

    create_learner = partial(method.create_learner, problem, data)
    with monitor:
        return run_alternation(
            create_learner,
            create_initial_bank,
            problem,
            monitor,
            checkpoint,
            phase,
            is_warm_start=init is not None,
            has_default_tol=has_default_tol,
        )


def _list_members(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else ()


def _import_arrays(value: Any, scope: DeviceScope) -> Any:
    """An array, or a list of them, with CuPy's views instead of PyTorch's tensors."""
    return list(map(scope.import_array, value)) if _list_members(value) else scope.import_array(value)


def _draw_seed(rng: Seed, communicator: Communicator) -> tuple[int, int | None]:
    """The seed of all ranks, and the value of `rng` that a resuming call must repeat."""
    seed = int(np.random.default_rng(rng).integers(1 << 62))
    if rng is None:
        return communicator.broadcast_value((seed, None))
    return communicator.broadcast_value((seed, int(rng) if isinstance(rng, Integral) else seed))


def _format_digest(*arrays: Array | None) -> str | None:
    """What a checkpoint stores instead of an option's arrays."""
    return None if arrays[0] is None else compute_digest(*arrays).hex()[:16]


def _check_l1_weight_shape(l1_weights: Array, shapes: set[Shape]) -> None:
    for shape in shapes:
        _checks.check_broadcastable(l1_weights[:, 0], (len(l1_weights), *shape), "l1_weights")


def _list_requirements(
    options: ProblemOptions, penalty: PenaltySum, loss: str, l1_weights: ArrayLike | None, device: str
) -> Requirements:
    """What the method must be able to do."""
    _checks.check_choice(loss, "loss", LOSSES)
    for name, is_used in ("multichannel", options.multichannel), (ABSOLUTE_LOSS, loss == "absolute"):
        if is_used and device != "cpu":
            raise NotImplementedError(f'{name} does not work with device="{device}"; use device="cpu"')
    is_required = {
        ABSOLUTE_LOSS: loss == "absolute",
        CHAIN_KIND: options.kind == "chain",
        SPATIAL_L1_WEIGHTS: l1_weights is not None and math.prod(np.shape(l1_weights)[1:]) > 1,
    }
    return dict([*penalty.get_requirements().items(), *((name, name) for name in is_required if is_required[name])])


def _compute_default_lam(problem: LearningProblem, data: TrainingSet | Stream, n_filters: int) -> float:
    if problem.loss == "squared":
        return data.normalization.default_lam
    with LoadingGuard():
        from fastsep.learning.methods.absolute import compute_default_absolute_lam

    assert isinstance(data, TrainingSet)
    return compute_default_absolute_lam(create_random_bank(problem, n_filters, data.dtype), data, problem.communicator)


def _describe_codes(
    problem: LearningProblem, data: TrainingSet | Stream, n_filters: int, couples_channels: bool
) -> CodeLayout:
    """What a penalty reads of the training images: their channel count and their scale."""
    channel_counts = data.channel_counts if couples_channels and isinstance(data, TrainingSet) else {1}
    if len(channel_counts) > 1:
        raise ValueError(f"the Joint penalty needs one channel count, but the images have {sorted(channel_counts)}")
    axes = read_axes((*channel_counts, *problem.size), len(problem.size), 0)
    return CodeLayout(n_filters, ImageAxes(axes, axes), problem.scale)


def learn(
    images: Images,
    n_filters: int | None = None,
    size: int | Sequence[int] | None = None,
    lam: float | None = None,
    *,
    kind: str | None = None,
    method: str = "auto",
    boundary: str = "constant",
    lowpass: Lowpass = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    init: Bank | None = None,
    rng: Seed = 0,
    weights: ArrayLike | Sequence[ArrayLike | None] | None = None,
    l1_weights: ArrayLike | None = None,
    positive: bool = False,
    penalty: PenaltyLike = None,
    loss: str = "squared",
    zero_mean: bool = False,
    nonnegative: bool = False,
    support: ArrayLike | None = None,
    taps: int | None = None,
    cg_tol: float = DEFAULT_CG_TOL,
    batch_pixels: int = DEFAULT_BATCH_PIXELS,
    checkpoint: PathLike | None = None,
    comm: Any = None,
    channel_axis: ChannelAxis = None,
    multichannel: bool = False,
    workers: int | None = None,
    device: str | None = None,
    progress: bool = False,
    callback: Callback | None = None,
) -> LearnResult:
    """Learn a bank: minimise the objective of `encode`, summed over the images, over unit-norm filters too.

    Parameters
    ----------
    images : iterable of arrays or paths, a directory, or an array
        Signals, images or volumes, of any sizes and in any units. NaN, masked and hot pixels are
        unknown, and images or artefacts that are far stronger than the rest are attenuated.
        An array that is passed alone is a stack along its first axis, but a 1-D array is one signal,
        and a 2-D array is one image if it has at least `size` rows. An array whose shape or values
        contradict that reading, such as epochs of a signal or a stack along the last axis, is
        refused until `size` or `channel_axis` says which it is.
    n_filters : int, optional
        By default 36, or that of `init` or `support`.
    size : int or tuple of int, optional
        Taps for all axes, or for each. By default 12, or that of `init` or `support`.
    lam : float, optional
        In the images' units; by default 1.5 times the root mean square of what is coded, without
        outliers, large flat areas and strong images. For recordings it is raised as in `encode`.
    kind : {"separable", "dense", "chain"}, optional
        The kind of bank: by default that of `init`, or "separable". Chains, which are faster from about
        24 taps a side, start from dense filters that are learned first, unless `init` is given.
    method : {"auto", "working-set", "online", "split", "apg"}
        The algorithm. "working-set" is the fastest for images that fit in memory. "online" reads
        them batch by batch, in constant memory. "auto" is "working-set", unless files, memmaps or
        an iterator hold more than 2^26 values and there is no `comm`.
    boundary, lowpass : optional
        As in `encode`.
    tol : float, optional
        Stop when the objective changes by less than this fraction per iteration, over five iterations:
        by default 2e-4, 3e-5 for "split" and 5e-5 for "apg". With 0, exactly `max_iter` iterations run.
        The default of "working-set" is 1.5e-4 for images and volumes. With several batches it returns the mean of
        an iteration's filters, and for dense filters its default rises by up to 2.5e-4 with what that mean gains.
        Without `init`, "working-set" first lowers its threshold to `lam`, in about nine iterations.
        "online" reads every image once, and then stops when the filters' mean squared change per
        iteration is below `tol`, by default 1e-4.
    max_iter : int, optional
        By default 500; for "online", where an iteration is one batch, no limit unless `tol` is 0.
        Reaching it gives a `ConvergenceWarning`, unless `tol` is 0.
    init : Bank, optional
        Filters to start from; they are projected onto unit-norm filters of `kind`.
    rng : int, Generator or None
        The seed of the initial filters. None draws a new one. For recordings, which are signals with filters of
        16 taps or more, these are the waveforms that recur in an excerpt; they stay centred and distinct.
    weights : arrays, optional
        Of each pixel's squared error, as in `encode`: one array for each image, or one for all.
    l1_weights : array, optional
        One for each filter, or an array that broadcasts to ``(K, *spatial_shape)`` for every image;
        "online", which crops the images, takes only the first.
    positive : bool
        Allow no negative codes.
    penalty : object or list, optional
        Of `fastsep.penalties`, as in `encode`. Every method takes `ElasticNet`; all but "split" take
        `SmoothMaps`; "working-set" and "apg" take `Joint`. `Garrote` and an object of your own need "apg", which
        "auto" then chooses. Such an object gets the maps of one training array at a time, as from `encode`.
    loss : {"squared", "absolute"}
        As in `encode`. The absolute loss is for "working-set"; its `lam` has no units, and is by default about 2.
    zero_mean : bool
        Make the taps of each filter sum to zero, in each channel.
    nonnegative : bool
        Allow no negative taps. Such filters fit no high-pass image, so pass ``lowpass=None`` too.
    support : boolean array of shape ``(K, *size)``, optional
        Taps outside it stay zero, which gives filters of mixed sizes. For separable filters, each is a box.
    taps : int, optional
        For ``kind="chain"``, the budget of each filter; by default six times its longest side,
        and at most a third of its dense size.
    cg_tol : float
        For ``method="split"``, the relative residual at which conjugate gradients stop.
    batch_pixels : int
        For "working-set" and "online", about how many pixels go into one step on the filters.
    checkpoint : path, optional
        A file that is kept up to date, and from which the same call resumes after any
        interruption. `tol` and `max_iter` may differ between the calls.
    comm : mpi4py.MPI.Comm, optional
        Every rank makes the same call with its own images, of which it may have none, and gets the
        same result. By default the ranks on one host share its cores.
    channel_axis : int, optional
        The axis of colours in each array. Each channel counts as an image, unless `multichannel`.
    multichannel : bool
        Learn dense or separable filters that span the channels, so that one map drives them all. The
        channels lie along `channel_axis` (the last, if that names several), and axes before an inner
        channel axis are a stack, as in ``(n, channels, length)``. An `init` with channels implies it.
    workers, device, progress, callback : optional
        As in `encode`.

    Examples
    --------
    >>> import fastsep as fs
    >>> from skimage.data import camera, coins
    >>> fs.learn([camera(), coins()], n_filters=8, size=(5, 7)).bank
    SeparableBank(8 filters of 5x7, float32)
    """
    with (
        Communicator(comm) as communicator,
        limit_workers(communicator.compute_worker_count()),
        limit_workers(workers),
        DeviceScope(device, images, weights, *_list_members(images), *_list_members(weights)) as scope,
    ):
        init = None if init is None else check_bank(init, "init")
        options = check_problem_options(kind, lam, boundary, taps, init, multichannel=multichannel, positive=positive)
        constraints = check_tap_constraints(options.kind, zero_mean, nonnegative, support)
        n_filters, size = resolve_bank_shape(n_filters, size, init, constraints.support)
        penalty_sum = read_penalty(penalty)
        penalty_sum.check_problem(n_filters, scope.device)
        requirements = _list_requirements(options, penalty_sum, loss, l1_weights, scope.device)
        suitable_methods = list_suitable_methods(method, requirements, scope.device)
        cg_tol = _checks.check_number(cg_tol, "cg_tol")
        batch_pixels = _checks.check_integer(batch_pixels, "batch_pixels")
        seed, rng_option = _draw_seed(rng, communicator)

        images = _import_arrays(images, scope)
        weights = _import_arrays(weights, scope)
        needs_digests = checkpoint is not None or comm is not None
        source = Source(
            images,
            weights,
            size,
            channel_axis,
            communicator,
            multichannel=options.multichannel,
            hashes_gpu_arrays=needs_digests,
        )
        size = source.size
        channel_count = source.channel_count
        if init is not None and init.n_channels != channel_count:
            raise ValueError(f"init has filters with {init.n_channels} channels, but the images have {channel_count}")
        check_dimensions(n_filters, size)
        check_zero_mean_is_feasible(constraints, math.prod(size))
        tap_count = n_filters * (channel_count or 1) * math.prod(size)
        _checks.require_memory(tap_count * _BYTES_PER_TAP, f"learning {n_filters} filters of size {size}")
        stacked_l1_weights = check_l1_weights(l1_weights, n_filters, len(size))
        if method == "auto":
            may_stream = comm is None and "online" in suitable_methods
            method = "online" if may_stream and source.exceeds_read_limit(_MAX_LOADED_VALUES) else suitable_methods[0]
        algorithm = METHODS[method]
        if max_iter is None:
            max_iter = DEFAULT_MAX_ITER if tol == 0 else algorithm.default_max_iter
        has_default_tol = tol is None
        if tol is None:
            tol = algorithm.default_tol
        shows_progress = progress and communicator.rank == 0
        monitor = Monitor("learn", "relative change", tol, max_iter, shows_progress, callback)

        stored_options = {  # these keys are part of the checkpoint format
            "kind": options.kind,
            "lam": options.lam,
            "boundary": options.boundary,
            "lowpass": resolve_lowpass(lowpass, size),
            "taps": options.taps,
            "n_filters": n_filters,
            "cg_tol": cg_tol,
            "batch_pixels": batch_pixels,
            "init": None if init is None else _format_digest(*init.to_arrays().values()),
            "rng": rng_option,
            "method": method,
            "size": size,
            "robust": True,
            "n_channels": channel_count,
            "positive": options.positive,
            "l1_weights": _format_digest(stacked_l1_weights),
            "zero_mean": constraints.zero_mean,
            "nonnegative": constraints.nonnegative,
            "support": _format_digest(constraints.support),
            "penalty": None if penalty_sum == PenaltySum() else repr(penalty_sum),
            "loss": loss,
            "recording": has_waveforms(size) and loss == "squared",
            "baseline": uses_baseline(lowpass, size) and loss == "squared",
            "device": scope.device,  # each has tiles, and so batches, of its own
        }
        shared_options = (stored_options, tol, max_iter, checkpoint is None)
        if communicator.reduce_any(shared_options != communicator.broadcast_value(shared_options)):
            raise ValueError("the ranks were given different options; only their images and weights may differ")
        is_defaulted = {"kind": kind is None, "lowpass": isinstance(lowpass, str), "robust": True}
        defaulted_names = [name for name in is_defaulted if is_defaulted[name]]
        checkpoint_file = Checkpoint(checkpoint, stored_options, defaulted_names, communicator)
        saved_run = checkpoint_file.saved_run
        kind = checkpoint_file.options["kind"]

        preprocessor = Preprocessor(
            checkpoint_file.options["lowpass"],
            scope.backend,
            checkpoint_file.options["robust"],
            loss == "absolute",
            checkpoint_file.options["recording"],
            checkpoint_file.options["baseline"],
        )
        data = algorithm.load_data(source, preprocessor, options.lam if loss == "squared" else None, communicator)
        check_known_pixels(data.has_known_pixels)
        if stacked_l1_weights is not None and isinstance(data, TrainingSet):
            _check_l1_weight_shape(stacked_l1_weights, data.shapes)
        checkpoint_file.register_images(data.fingerprint, data.dtype)
        scale = data.normalization.scale
        if stacked_l1_weights is not None:
            stacked_l1_weights = scope.backend.to_device(stacked_l1_weights)
        problem = LearningProblem(
            size=size,
            project=UnitNormProjection(kind, channel_count, constraints),
            regularizer=Regularizer(1.0, positive=options.positive),
            boundary=boundary,
            communicator=communicator,
            backend=scope.backend,
            seed=saved_run.seed if saved_run else seed,
            cg_tol=cg_tol,
            batch_pixels=batch_pixels,
            scale=scale,
            loss=loss,
            penalty=penalty_sum,
            channel_count=channel_count,
            constraints=constraints,
            is_recording=checkpoint_file.options["recording"],
        )
        lam = options.lam
        # With one channel and a given lam, the search would take longer than the iterations that it saves.
        if problem.is_recording and (lam is None or (init is None and channel_count is not None)):
            start = choose_start(problem, data, n_filters, kind, init)
            problem = replace(problem, initial_bank=start.bank)
            lam = lam or start.default_lam
        lam = lam or _compute_default_lam(problem, data, n_filters)
        layout = _describe_codes(problem, data, n_filters, Capability.GROUP_NORM in requirements)
        regularizer = penalty_sum.create_regularizer(lam, layout, stacked_l1_weights, options.positive)
        problem = replace(problem, regularizer=regularizer)

        if kind == "chain":
            if saved_run and saved_run.phase == MAIN_PHASE:
                init = saved_run.bank
            elif init is None:  # the supports of a chain can be chosen only for a known filter
                dense_monitor = Monitor("learn, dense start", "relative change", tol, max_iter, shows_progress)
                init = _run_phase(
                    DENSE_PHASE,
                    algorithm,
                    problem,
                    data,
                    n_filters,
                    None,
                    dense_monitor,
                    checkpoint_file,
                    has_default_tol,
                ).bank
            support_rng = problem.create_rng(RandomStream.CHAIN_SUPPORTS)
            problem = replace(
                problem, project=ChainProjection(size, options.taps or choose_tap_budget(size), support_rng)
            )
        learner = _run_phase(
            MAIN_PHASE, algorithm, problem, data, n_filters, init, monitor, checkpoint_file, has_default_tol
        )
        bank = learner.compute_result_bank()
        objective, bank = communicator.broadcast_value((learner.compute_final_objective(), bank))

    if monitor.steps and not learner.map_energies.any():
        warn_convergence(
            f"no code is non-zero at lam={lam:.3g}, so nothing was learned; lower lam, or check the images"
        )
    coding_options = {
        "boundary": boundary,
        "lowpass": "auto" if preprocessor.uses_baseline else preprocessor.smoothing_weight,
        "l1_weights": None if l1_weights is None else np.array(l1_weights),
        "positive": options.positive,
        "penalty": penalty,
        "loss": loss,
    }
    return LearnResult(
        bank, lam, objective * scale**2, monitor.converged, len(monitor.steps), monitor.history, coding_options
    )
