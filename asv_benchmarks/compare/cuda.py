"""Time the public calls on arrays that are on the GPU, with the peers in the same run."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cupy
import numpy as np
import torch
from sporco.cupy.admm.cbpdn import ConvBPDN

import fastsep as fs
from fastsep.io.images import read_grey

from .common import SPORCO_PROBLEM, Row, create_speedup_row, format_duration, measure_seconds
from .inputs import apply_highpass, load_training_set

_TARGET_SCORE = 1205
_SEED_COUNT = 5
_SPORCO_RHO_OPTIONS = [{}, *({"rho": rho, "AutoRho": {"Enabled": False}} for rho in (2.0, 5.0, 10.0))]


def measure_gpu_seconds(job: Callable[[], object], repeat_count: int = 9) -> float:
    """The median wall time until the GPU is idle, after one call that loads the kernels."""

    def run_to_completion() -> None:
        job()
        cupy.cuda.runtime.deviceSynchronize()

    run_to_completion()
    return measure_seconds(run_to_completion, repeat_count)


def measure_host_seconds(job: Callable[[], object]) -> float:
    job()
    return measure_seconds(job, 3)


def load_tiled_image(data_directory: Path, side: int) -> np.ndarray:
    """The high-pass part of barbara, repeated or cropped."""
    image = apply_highpass(read_grey(data_directory / "thesis/barbara.png"))
    return np.pad(image, (0, max(side - len(image), 0)), "wrap")[:side, :side].copy()


def _create_sporco_solver(image: cupy.ndarray, bank: fs.Bank, lam: float, **options: object) -> ConvBPDN:
    dictionary = cupy.asarray(fs.DenseBank(bank.to_dense()).to_sporco())
    return ConvBPDN(dictionary, image, lam, ConvBPDN.Options({"RelStopTol": 0, **options}), dimK=0)


def _count_sporco_iterations(image: cupy.ndarray, bank: fs.Bank, lam: float, options: dict) -> int:
    """To within 0.1% of the optimum."""
    target = 1.001 * fs.encode(image, bank, lam, tol=0.003, **SPORCO_PROBLEM).objective
    stopping_options = {"AuxVarObj": True, "Callback": lambda solver: solver.itstat[-1].ObjFun < target}
    solver = _create_sporco_solver(image, bank, lam, MaxMainIter=300, **stopping_options, **options)
    solver.solve()
    return len(solver.itstat)


def measure_sporco_rows(data_directory: Path) -> Iterator[Row]:
    """SPORCO's time is that of its iterations alone, with the best of several rho; fastsep's is the whole call."""
    bank = fs.pretrained()
    tuning_image = cupy.asarray(load_tiled_image(data_directory, 512))
    for lam in 0.1, 0.02:
        options = min(_SPORCO_RHO_OPTIONS, key=partial(_count_sporco_iterations, tuning_image, bank, lam))
        for side in 512, 2048:
            image = cupy.asarray(load_tiled_image(data_directory, side))
            count = _count_sporco_iterations(image, bank, lam, options)
            solver = _create_sporco_solver(image, bank, lam, MaxMainIter=count, FastSolve=True, **options)
            peer_seconds = measure_gpu_seconds(solver.solve, 1)
            encode = partial(fs.encode, image, bank, lam, **SPORCO_PROBLEM)
            note = f"{encode().objective / encode(tol=0.003).objective - 1:.3%} above the optimum"
            peer_note = f"`sporco.cupy`, {count} iterations"
            job = f"code {side}x{side}, lam {lam}, periodic"
            yield create_speedup_row(job, measure_gpu_seconds(encode), peer_seconds, note, peer_note)


def _compare_with_cpu(job: str, image: np.ndarray, bank: fs.Bank, lam: float | None, **options: object) -> Row:
    encode_on_gpu = partial(fs.encode, cupy.asarray(image), bank, lam, **options)
    encode_on_cpu = partial(fs.encode, image, bank, lam, **options)
    note = f"{encode_on_gpu().n_iter} iterations"
    return create_speedup_row(job, measure_gpu_seconds(encode_on_gpu), measure_host_seconds(encode_on_cpu), note, "CPU")


def measure_coding_rows(data_directory: Path) -> Iterator[Row]:
    bank = fs.pretrained()
    images = {side: load_tiled_image(data_directory, side) for side in (128, 512, 2048)}
    for side, lam in (128, 0.1), *itertools.product((512, 2048), (0.1, 0.02)):
        yield _compare_with_cpu(f"code {side}x{side}, lam {lam}", images[side], bank, lam, lowpass=None)
    stack = np.stack([np.roll(images[512], shift, axis=1) for shift in range(16)])
    yield _compare_with_cpu("code 16 of 512x512, lam 0.1", stack, bank, 0.1, lowpass=None, channel_axis=0)
    photograph = read_grey(data_directory / "thesis/barbara.png").astype(np.float32)
    yield _compare_with_cpu("code 512x512, all defaults", photograph, bank, None)
    compare = partial(_compare_with_cpu, lam=0.1, lowpass=None)
    for name in "separable-8", "separable-16", "dense-12":
        yield compare(f"code 2048x2048, lam 0.1, `{name}`", images[2048], fs.pretrained(name))
    yield compare("code 2048x2048, lam 0.1, float64", images[2048].astype(float), bank)
    with_gaps = np.where(np.random.default_rng(0).random((2048, 2048)) < 0.1, np.nan, images[2048])
    yield compare("code 2048x2048, lam 0.1, 10% NaN", with_gaps, bank)
    yield compare("code 512x512, lam 0.1, FISTA", images[512], bank, solver="fista")
    on_gpu, on_cpu = (
        fs.encode(images[512], bank, 0.1, lowpass=None, tol=1e-4, device=device) for device in ("cuda", "cpu")
    )
    yield Row("optimum of 512x512, lam 0.1", f"{on_gpu.objective:.4f}", f"{on_cpu.objective:.4f}, CPU")


def measure_learning_rows(data_directory: Path) -> Iterator[Row]:
    images = load_training_set(data_directory)
    gpu_images = cupy.asarray(images)

    def score_bank(bank: fs.Bank) -> float:
        return fs.encode(gpu_images, bank, 0.1, channel_axis=0, tol=0.01, **SPORCO_PROBLEM).objective

    def bind_shortest_run(training_images: object, seed: int) -> partial:
        learn = partial(fs.learn, training_images, 36, 12, 0.1, tol=0, rng=seed, **SPORCO_PROBLEM)
        count = next(count for count in range(8, 200) if score_bank(learn(max_iter=count).bank) <= _TARGET_SCORE)
        return partial(learn, max_iter=count)

    durations = [measure_gpu_seconds(bind_shortest_run(gpu_images, seed), 5) for seed in range(_SEED_COUNT)]
    note = f"median of {_SEED_COUNT} seeds, {format_duration(min(durations))} to {format_duration(max(durations))}"
    cpu_seconds = measure_host_seconds(bind_shortest_run(images, 0))
    job = f"learn separable to a score of {_TARGET_SCORE}"
    yield create_speedup_row(job, float(np.median(durations)), cpu_seconds, note, "CPU, one seed")
    for kind in "separable", "dense":
        jobs = [partial(fs.learn, source, 36, 12, 0.1, kind=kind, **SPORCO_PROBLEM) for source in (gpu_images, images)]
        note, cpu_note = (f"score {score_bank(job().bank):.1f}" for job in jobs)
        seconds = measure_gpu_seconds(jobs[0], 3), measure_host_seconds(jobs[1])
        yield create_speedup_row(f"learn {kind}, default `tol`", *seconds, note, f"CPU, {cpu_note}")


def measure_filtering_rows(data_directory: Path) -> Iterator[Row]:
    torch.backends.cudnn.benchmark = True
    rng = np.random.default_rng(0)
    banks = {name: fs.pretrained(name) for name in ("separable-12", "separable-8", "separable-16", "dense-12")}
    banks["separable 31x31"] = fs.SeparableBank(*rng.standard_normal((2, 36, 31), np.float32))
    for name, side in ("separable-12", 512), ("separable-12", 4096), *itertools.product(banks, [2048]):
        bank = banks[name]
        image = torch.as_tensor(load_tiled_image(data_directory, side)).cuda()
        taps = torch.as_tensor(bank.to_dense()).cuda().flip(1, 2)[:, None]
        seconds = measure_gpu_seconds(partial(bank.convolve, image))
        conv2d = partial(torch.nn.functional.conv2d, image[None], taps, padding=bank.size[0] // 2)
        job = f"`convolve` {side}x{side}, {len(bank)} filters, `{name}`"
        yield create_speedup_row(job, seconds, measure_gpu_seconds(conv2d), peer_note="`conv2d`")
    bank = banks["separable-12"]
    image = torch.as_tensor(load_tiled_image(data_directory, 2048)).cuda()
    codes = fs.encode(image, bank, 0.1, lowpass=None).codes
    maps = codes.to_dense()
    taps = torch.as_tensor(bank.to_dense()).cuda().flip(1, 2)[None]
    peer_seconds = measure_gpu_seconds(partial(torch.nn.functional.conv2d, maps, taps, padding=6))
    for name, operand in ("dense maps", maps), ("`Codes`", codes):
        seconds = measure_gpu_seconds(partial(bank.synthesize, operand))
        yield create_speedup_row(f"`synthesize` 2048x2048 from {name}", seconds, peer_seconds, peer_note="`conv2d`")


SECTIONS = {
    "filtering": measure_filtering_rows,
    "coding": measure_coding_rows,
    "sporco": measure_sporco_rows,
    "learning": measure_learning_rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m asv_benchmarks.compare.cuda", description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with the subdirectories kodak and thesis")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name())
    for section in arguments.only:
        print(f"\n## {section}\n\n| job | fastsep | peer | ratio |\n|---|---|---|---|")
        for row in SECTIONS[section](arguments.data):
            print(f"| {' | '.join(row)} |", flush=True)
        cupy.get_default_memory_pool().free_all_blocks()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
