"""The peers' times for a case. A slow peer runs on a crop, and its time is scaled by the pixel count."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
from scipy import ndimage, signal
from skimage.restoration import inpaint_biharmonic
from sporco.admm.cbpdn import ConvBPDNMaskDcpl
from sporco.dictlrn.cbpdndl import ConvBPDNDictLearn

import fastsep as fs

from ..compare.coding import measure_sporco_seconds, tune_sporco_rho
from ..compare.common import SPORCO_PROBLEM, measure_seconds
from .cases import Case

TIMEOUT_SECONDS = 1.0  # of a run to a target objective
INPAINTING_PIXEL_COUNT = 500 * 560
_CODING_PIXEL_COUNT = 96 * 96

type StopPredicate = Callable[[Any], bool]  # of a SPORCO solver


class TimeToTarget(NamedTuple):
    seconds: float
    reached_target: bool


def _extrapolate_seconds(case: Case, crop: np.ndarray, seconds: float) -> float:
    return seconds * case.stack.size / crop.size


def _convolve_separable(factors: tuple[np.ndarray, ...], array: np.ndarray) -> np.ndarray:
    for axis, factor in enumerate(factors):
        array = ndimage.convolve1d(array, factor, axis)
    return array


def _create_filter_functions(bank: fs.Bank, out: np.ndarray) -> list[Callable[[np.ndarray], np.ndarray]]:
    """One OpenCV or SciPy call for each filter."""
    if bank.ndim == 1:
        return [partial(signal.oaconvolve, in2=kernel, mode="same") for kernel in bank.to_dense()]
    if bank.ndim == 3:
        return [partial(_convolve_separable, factors) for factors in zip(*bank.factors, strict=True)]
    if isinstance(bank, fs.SeparableBank):
        return [
            partial(cv2.sepFilter2D, ddepth=-1, kernelX=horizontal, kernelY=vertical, dst=out)
            for vertical, horizontal in zip(*bank.factors, strict=True)
        ]
    return [partial(cv2.filter2D, ddepth=-1, kernel=kernel, dst=out) for kernel in bank.to_dense()]


def measure_filtering(case: Case) -> float:
    """Into one buffer, which stays in the cache: a bound for `convolve`, `analyze` and `synthesize` alike."""
    images = case.stack[:30].astype(np.result_type(case.dtype, np.float32))
    filter_functions = _create_filter_functions(case.bank, np.empty_like(images[0]))

    def filter_images() -> None:
        for image in images:
            for apply_filter in filter_functions:
                apply_filter(image)

    return _extrapolate_seconds(case, images, measure_seconds(filter_images, 3))


def _run_to_target(
    case: Case, crop: np.ndarray, create_solver: Callable[[StopPredicate], Any], has_reached_target: StopPredicate
) -> TimeToTarget:
    def should_stop(solver: Any) -> bool:
        return has_reached_target(solver) or time.perf_counter() - start > TIMEOUT_SECONDS

    solver = create_solver(should_stop)
    start = time.perf_counter()
    solver.solve()
    seconds = time.perf_counter() - start
    return TimeToTarget(_extrapolate_seconds(case, crop, seconds), has_reached_target(solver))


def _measure_image_coding(case: Case, image: np.ndarray) -> TimeToTarget:
    weights = case.known_mask[case.select_crop(_CODING_PIXEL_COUNT)[1:]] if case.is_masked else None
    encode = partial(fs.encode, image, case.bank, case.lam, weights=weights, tol=0, **SPORCO_PROBLEM)
    target = 1.001 * encode(max_iter=150).objective
    if weights is None:
        rho_options = tune_sporco_rho(image, case.bank, case.lam)
        seconds = measure_sporco_seconds(image, case.bank, case.lam, target, rho_options)
        return TimeToTarget(_extrapolate_seconds(case, image, seconds), True)

    def create_solver(should_stop: StopPredicate) -> ConvBPDNMaskDcpl:
        dictionary = fs.DenseBank(case.bank.to_dense()).to_sporco()
        options = ConvBPDNMaskDcpl.Options({"RelStopTol": 0, "AuxVarObj": True, "Callback": should_stop})
        return ConvBPDNMaskDcpl(dictionary, image, case.lam, weights.astype(float), options)

    def has_reached_target(solver: ConvBPDNMaskDcpl) -> bool:
        if solver.k % 20:
            return False
        maps = np.moveaxis(solver.getcoef()[:, :, 0, 0], -1, 0)
        centred_maps = np.roll(maps, np.array(case.filter_size) // 2, (1, 2))
        return encode(init=centred_maps, max_iter=0).objective < target

    return _run_to_target(case, image, create_solver, has_reached_target)


def measure_coding(case: Case) -> TimeToTarget:
    """SPORCO's ADMM to within 0.1% of the optimum of the periodic problem."""
    images = case.subtract_lowpass(case.crop_stack(_CODING_PIXEL_COUNT))
    results = [_measure_image_coding(case, image) for image in images]
    mean_seconds = float(np.mean([result.seconds for result in results]))
    return TimeToTarget(mean_seconds, all(result.reached_target for result in results))


def measure_learning(case: Case) -> TimeToTarget:
    """SPORCO's PGM learner, on dense filters and without a mask, to within 1% of our objective for the case's kind."""
    images = case.subtract_lowpass(case.crop_stack(128 * 128))
    ndim = len(case.filter_size)
    scale = case.peak_value if ndim == 2 else float(images.std() / 0.05)  # its step size suits a photograph's scale
    images = images / scale
    lam = case.lam / scale
    kind = "dense" if case.kind == "dense" else "separable"
    result = fs.learn(images, case.filter_count, case.filter_size, lam, kind=kind, tol=0, max_iter=50, **SPORCO_PROBLEM)
    initial_filters = np.random.default_rng(0).standard_normal((*case.filter_size, case.filter_count))

    def create_solver(should_stop: StopPredicate) -> ConvBPDNDictLearn:
        options = {
            "MaxMainIter": 1000,
            "Callback": should_stop,
            "CBPDN": {"rho": 5.5},
            "CCMOD": {"L": 14.0 * len(images)},
        }
        return ConvBPDNDictLearn(
            initial_filters.astype(images.dtype),
            np.moveaxis(images, 0, -1),
            lam,
            ConvBPDNDictLearn.Options(options, dmethod="pgm"),
            dmethod="pgm",
            dimK=1,
            dimN=ndim,
        )

    def has_reached_target(solver: ConvBPDNDictLearn) -> bool:
        # Its early iterates are infeasible, and their objective is too low.
        return len(solver.itstat) > 20 and solver.itstat[-1].ObjFun < 1.01 * result.objective

    return _run_to_target(case, images, create_solver, has_reached_target)


def measure_denoising(case: Case) -> float:
    import bm3d

    images = case.crop_stack(256 * 256)[:3] / case.peak_value
    if case.data_name == "colour":
        seconds = measure_seconds(partial(bm3d.bm3d_rgb, np.moveaxis(images, 0, -1), 0.1))
    else:
        seconds = sum(measure_seconds(partial(bm3d.bm3d, image, 0.1)) for image in images)
    return _extrapolate_seconds(case, images, seconds)


def measure_inpainting(case: Case) -> tuple[float, float]:
    """The time, and the standard deviation of the error."""
    crop_index = case.select_crop(INPAINTING_PIXEL_COUNT)
    images = case.stack[crop_index]
    inpaint = partial(inpaint_biharmonic, images, ~case.known_mask[crop_index[1:]], channel_axis=0)
    seconds = _extrapolate_seconds(case, images, measure_seconds(inpaint))
    return seconds, float(np.std(case.peak_value * inpaint() - images))
