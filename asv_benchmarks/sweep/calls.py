"""The measurements of each public call on one case."""

import math
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import dask.array as da
import numpy as np

import fastsep as fs

from ..benchmarks.common import UserRidge
from ..compare import limits
from ..compare.common import count_iterations, measure_seconds
from . import peers
from .cases import Case

_MAX_USER_PENALTY_PIXELS = 1 << 19  # it keeps about 13 copies of the dense maps
_UNLIMITED_ITERATIONS = 10**6


class Measurement(NamedTuple):
    """A call that did not reach its target has the time for which it ran."""

    call: str
    seconds: float
    reached_target: bool = True
    peer_seconds: float | None = None
    peer_reached_target: bool = True
    note: str = ""
    float32_seconds: float | None = None

    def attach_peer(self, peer: peers.TimeToTarget) -> Measurement:
        return self._replace(peer_seconds=peer.seconds, peer_reached_target=peer.reached_target)


def _measure_warm_seconds(job: Callable[[], object]) -> float:
    """The time with the kernels loaded; a short job is repeated for about 0.6 s."""
    job()
    seconds = measure_seconds(job)
    return measure_seconds(job, min(int(0.6 / seconds), 51)) if seconds < 0.2 else seconds


def _create_stop_callback(timeout: float, target: float = -math.inf) -> Callable[[fs.Step], None]:
    def stop_if_done(step: fs.Step) -> None:
        if step.objective <= target or step.seconds > timeout:
            raise StopIteration

    return stop_if_done


def _run_to_target(call: str, solve: Callable[..., fs.EncodeResult], target: float, timeout: float) -> Measurement:
    with warnings.catch_warnings(action="ignore"):
        solve(tol=0, max_iter=1)  # loads the kernels
    start = time.perf_counter()
    result = solve(tol=0, max_iter=_UNLIMITED_ITERATIONS, callback=_create_stop_callback(timeout, target))
    return Measurement(call, time.perf_counter() - start, bool(result.history.objective[-1] <= target))


def _count_multiply_adds(bank: fs.Bank) -> int:
    """For each pixel, of a bank that is separable, mixed or dense."""
    if isinstance(bank, fs.MixedBank):
        return _count_multiply_adds(bank.basis) + bank.weights.size
    return len(bank) * (sum(bank.size) if isinstance(bank, fs.SeparableBank) else math.prod(bank.size))


def _measure_operators(case: Case) -> Iterator[Measurement]:
    bank = case.bank
    is_single_image = len(case.stack) == 1
    image = case.stack[0] if is_single_image else case.stack
    channel_axis = None if is_single_image else 0
    peer_seconds = peers.measure_filtering(case)
    maps = bank.analyze(image, channel_axis=channel_axis)
    compute_bound_seconds = image.size * _count_multiply_adds(bank) / limits.measure_multiply_add_peak(maps.dtype.name)
    store_bound_seconds = maps.nbytes / limits.measure_store_bandwidth(max(maps.nbytes, 1 << 20))

    seconds = _measure_warm_seconds(partial(bank.convolve, image, out=maps, channel_axis=channel_axis))
    note = f"{compute_bound_seconds / seconds:.0%} of the peak, {store_bound_seconds / seconds:.0%} of the stores"
    yield Measurement("convolve", seconds, peer_seconds=peer_seconds, note="" if case.kind == "chain" else note)
    seconds = _measure_warm_seconds(partial(bank.analyze, image, case.boundary, channel_axis=channel_axis))
    yield Measurement("analyze", seconds, peer_seconds=peer_seconds)
    seconds = _measure_warm_seconds(partial(bank.synthesize, maps, case.boundary, channel_axis=channel_axis))
    yield Measurement("synthesize maps", seconds, peer_seconds=peer_seconds)
    if is_single_image and case.kind != "chain":
        seconds = limits.measure_scan_seconds(case.subtract_lowpass(case.stack)[0], bank, case.lam)
        yield Measurement("scan", seconds, note=f"{compute_bound_seconds / seconds:.0%} of the peak")


def _measure_coding(case: Case) -> Iterator[Measurement]:
    encode = partial(fs.encode, case.stack, case.bank, case.lam, channel_axis=0, **case.problem_options)
    reference = encode(tol=2e-3, max_iter=10**4, callback=_create_stop_callback(3.0))
    target = 1.001 * reference.objective
    iteration_count = count_iterations(reference.history.objective, target)
    seconds = _measure_warm_seconds(partial(encode, tol=0, max_iter=iteration_count))
    note = f"{reference.codes.nnz / math.prod(reference.codes.shape):.2%} non-zero"
    yield Measurement("encode to 0.1%", seconds, note=note).attach_peer(peers.measure_coding(case))
    timeout = max(peers.TIMEOUT_SECONDS, seconds)
    for solver in "fista", "admm":
        yield _run_to_target(f"encode to 0.1%, {solver}", partial(encode, solver=solver), target, timeout)

    seconds = _measure_warm_seconds(encode)
    result = encode()
    note = f"{result.objective / reference.objective - 1:+.3%}"
    yield Measurement("encode to tol", seconds, result.converged, note=note)
    for solver in "fista", "admm":
        result = encode(solver=solver, callback=_create_stop_callback(seconds))
        yield Measurement(f"encode to tol, {solver}", result.history.seconds[-1], result.converged)

    seconds = _measure_warm_seconds(partial(case.bank.synthesize, reference.codes, case.boundary))
    yield Measurement("synthesize codes", seconds)
    yield Measurement("add codes", _measure_warm_seconds(lambda: reference.codes + result.codes))
    yield Measurement("activity", _measure_warm_seconds(partial(reference.codes.compute_activity, 9)))


def _measure_chunked_coding(case: Case) -> Measurement:
    """Dask's tasks have one thread each. A small stack is one chunk, and is then loaded whole."""
    source = da.from_array(case.stack, chunks=(1, *(length // 2 for length in case.stack.shape[1:])))
    encode = partial(fs.encode, bank=case.bank, lam=case.lam, channel_axis=0, **case.problem_options)
    seconds = _measure_warm_seconds(partial(encode, source))
    note = f"{seconds / _measure_warm_seconds(partial(encode, case.stack)):.2f}x the time in memory"
    return Measurement("encode to tol, Dask", seconds, note=note)


def _measure_learning(case: Case) -> Iterator[Measurement]:
    """A bank's score is the objective of coding the images with it. The target is 1% above the default's."""
    options = case.problem_options
    learn = partial(fs.learn, case.stack, case.filter_count, case.filter_size, case.lam, kind=case.kind, **options)

    def score_bank(bank: fs.Bank) -> float:
        max_iter = case.coding_iteration_count
        return fs.encode(case.stack, bank, case.lam, channel_axis=0, tol=0, max_iter=max_iter, **options).objective

    def measure_to_target(call: str, method: str, longest_run: fs.LearnResult) -> Measurement:
        """The time of the fewest iterations that reach the target, found by exponential and binary search."""
        if score_bank(longest_run.bank) > target:
            return Measurement(call, longest_run.history.seconds[-1], reached_target=False)
        run_method = partial(learn, method=method, tol=0)
        insufficient_count = 0
        sufficient_count = longest_run.n_iter
        while sufficient_count - insufficient_count > 1 + insufficient_count // 8:
            count = min(2 * insufficient_count + 2, (insufficient_count + sufficient_count) // 2)
            if score_bank(run_method(max_iter=count).bank) <= target:
                sufficient_count = count
            else:
                insufficient_count = count
        return Measurement(call, _measure_warm_seconds(partial(run_method, max_iter=sufficient_count)))

    learn(tol=0, max_iter=5)  # loads the kernels
    result = learn(callback=_create_stop_callback(6.0))
    yield Measurement("learn", result.history.seconds[-1], result.converged, note=f"{result.n_iter} iterations")
    target = 1.01 * score_bank(result.bank)
    default = measure_to_target("learn to 1%", "auto", result)
    yield default.attach_peer(peers.measure_learning(case))
    if case.kind == "chain":
        return
    for method in "online", "apg", "split":
        learn(method=method, tol=0, max_iter=1)  # loads the kernels
        callback = _create_stop_callback(1.5 * default.seconds)
        result = learn(method=method, tol=0, max_iter=_UNLIMITED_ITERATIONS, callback=callback)
        yield measure_to_target(f"learn to 1%, {method}", method, result)
    if case.stack.size <= _MAX_USER_PENALTY_PIXELS:
        seconds = measure_seconds(partial(learn, penalty=UserRidge(0.1), tol=0, max_iter=2))
        yield Measurement("learn, 2 iterations with a user's penalty", seconds)


def _measure_restoration(case: Case) -> Iterator[Measurement]:
    noisy = case.stack + 0.1 * case.peak_value * np.random.default_rng(0).standard_normal(case.stack.shape)
    noisy = (noisy.clip(0, 255) if case.dtype == "uint8" else noisy).astype(case.dtype)
    denoise = partial(fs.denoise, noisy, channel_axis=0)
    inpaint = partial(fs.inpaint, case.stack, ~case.known_mask, channel_axis=0)
    yield Measurement("denoise, l1", _measure_warm_seconds(partial(denoise, bank=case.bank)))
    yield Measurement("inpaint, l1", _measure_warm_seconds(partial(inpaint, bank=case.bank)))
    spatial_ndim = len(case.filter_size)
    if spatial_ndim == 3:
        yield Measurement("denoise", _measure_warm_seconds(denoise))
    if spatial_ndim == 3 or (spatial_ndim == 2 and case.has_baseline_bank):
        psf = np.full((3,) * spatial_ndim, 3.0**-spatial_ndim)
        yield Measurement("deblur", _measure_warm_seconds(partial(fs.deblur, noisy, psf, channel_axis=0)))
        subsampled = case.stack[:, *(slice(None, None, 2),) * spatial_ndim]
        yield Measurement("upscale", _measure_warm_seconds(partial(fs.upscale, subsampled, 2, channel_axis=0)))
    if spatial_ndim != 2 or not case.has_baseline_bank:
        return
    yield Measurement("denoise", _measure_warm_seconds(denoise), peer_seconds=peers.measure_denoising(case))
    camera_noise = fs.Noise(0.02 * case.peak_value, 0.02 * case.peak_value, spectrum=[[4, 1], [1, 0.25]])
    yield Measurement("denoise, camera noise", _measure_warm_seconds(partial(denoise, noise=camera_noise)))
    crop_index = case.select_crop(peers.INPAINTING_PIXEL_COUNT)
    peer_seconds, peer_error = peers.measure_inpainting(case)
    for call, method in ("inpaint", "auto"), ("inpaint, biharmonic", "biharmonic"):
        error = np.std(inpaint(method=method)[crop_index].astype(float) - case.stack[crop_index])
        note = f"{20 * np.log10(peer_error / error):+.1f} dB on the peer"
        seconds = _measure_warm_seconds(partial(inpaint, method=method))
        yield Measurement(call, seconds, peer_seconds=peer_seconds, note=note)


def _measure_estimator(case: Case) -> Iterator[Measurement]:
    """The same work as five iterations of `learn`, and as `encode`."""
    arguments = case.filter_count, case.filter_size, case.lam
    options = {"kind": case.kind, "boundary": case.boundary, "tol": 0, "max_iter": 5}
    estimator = fs.ConvolutionalDictionaryLearning(*arguments, **options)
    learn_seconds = _measure_warm_seconds(partial(fs.learn, case.stack, *arguments, **options))
    seconds = _measure_warm_seconds(partial(estimator.fit, case.stack))
    yield Measurement("estimator fit", seconds, note=f"{seconds / learn_seconds:.2f}x the time of learn")
    estimator.bank_ = case.bank
    yield Measurement("estimator transform", _measure_warm_seconds(partial(estimator.transform, case.stack)))


def _measure_command(case: Case) -> Measurement:
    with tempfile.TemporaryDirectory() as directory:
        np.save(f"{directory}/image.npy", case.stack[0] if len(case.stack) == 1 else case.stack)
        case.bank.save(f"{directory}/bank.npz")
        arguments = f"encode image.npy --bank bank.npz --lam {case.lam} --boundary {case.boundary} -o codes.npz"
        command = [sys.executable, "-m", "fastsep", *arguments.split()]
        run_command = partial(subprocess.run, command, cwd=directory, check=True, capture_output=True)
        return Measurement("command encode", measure_seconds(run_command))


def _measure_calls(case: Case) -> Iterator[Measurement]:
    """Every call to which the case's parameter applies."""
    is_default_problem = case.lam_factor == 1 and not case.is_masked
    if is_default_problem:
        yield from _measure_operators(case)
    yield from _measure_coding(case)
    yield _measure_chunked_coding(case)
    if case.kind != "mixed":
        yield from _measure_learning(case)
    if is_default_problem and case.boundary == "constant":
        yield from _measure_restoration(case)
    if not case.is_masked:
        if case.kind not in ("mixed", "chain"):
            yield from _measure_estimator(case)
        yield _measure_command(case)


def measure_case(case: Case) -> Iterator[Measurement]:
    """In float64, each call is followed by the same call in float32, so that both meet the same machine load."""
    if case.dtype != "float64":
        yield from _measure_calls(case)
        return
    float32_case = replace(case, dtype="float32")
    for measurement, float32 in zip(_measure_calls(case), _measure_calls(float32_case), strict=True):
        yield measurement._replace(float32_seconds=float32.seconds if float32.reached_target else None)
