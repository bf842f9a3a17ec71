"""Each measurement of the thesis, made once and cached in the output directory."""

import hashlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from skimage.metrics import structural_similarity

from fastsep._load import load
from fastsep._types import Array
from fastsep.approximation.approximate import approximate
from fastsep.banks.base import Bank
from fastsep.coding.encode import EncodeResult, encode
from fastsep.io.atomic_write import open_atomically
from fastsep.io.images import find_images, read_grey
from fastsep.learning.learn import LearnResult, learn

CATEGORIES = ("nat-sep", "non-sep", "apr-sep")  # natively separable, non-separable, and approximated by separable
LEARNED_KINDS = {"nat-sep": "separable", "non-sep": "dense"}
CG_TOLERANCES = (1e-3, 1e-5)
TIMING_LAM = 0.5
_NOISE_SIGMA = 0.2
_LEARNING_LAM = 0.1


class Profile(NamedTuple):
    """The problem sizes of a run."""

    filter_count: int
    filter_sizes: tuple[int, ...]
    figure_filter_size: int
    training_crop_side: int
    test_crop_side: int | None
    iteration_count: int
    timed_iteration_count: int
    timed_image_counts: tuple[int, ...]  # the last is the size of the training set
    timed_filter_counts: tuple[int, ...]
    lam_grids: dict[str, list[float]]  # for each task, in decreasing order


FULL_PROFILE = Profile(
    filter_count=36,
    filter_sizes=(8, 12, 16),
    figure_filter_size=12,
    training_crop_side=256,
    test_crop_side=None,
    iteration_count=200,
    timed_iteration_count=20,
    timed_image_counts=(5, 10, 20),
    timed_filter_counts=(18, 36, 72),
    lam_grids={"denoising": np.linspace(1, 0.1, 19).tolist(), "inpainting": np.geomspace(0.1, 1e-3, 5).tolist()},
)
QUICK_PROFILE = Profile(
    filter_count=4,
    filter_sizes=(5, 6),
    figure_filter_size=6,
    training_crop_side=40,
    test_crop_side=48,
    iteration_count=6,
    timed_iteration_count=2,
    timed_image_counts=(1, 2),
    timed_filter_counts=(3, 4),
    lam_grids={"denoising": [0.8, 0.4], "inpainting": [0.1, 0.01]},
)


def _crop_centre(image: Array, side: int | None) -> Array:
    if side is None:
        return image
    top, left = (max(length - side, 0) // 2 for length in image.shape)
    return image[top : top + side, left : left + side]


def _read_training_images(directory: Path, profile: Profile) -> list[Array]:
    count = profile.timed_image_counts[-1]
    side = profile.training_crop_side
    images = [_crop_centre(read_grey(path), side) for path in find_images(directory)[:count]]
    if len(images) < count or any(image.shape != (side, side) for image in images):
        raise ValueError(f"{directory} must hold {count} images of at least {side} pixels a side")
    return images


def _read_test_images(directory: Path, profile: Profile) -> dict[str, Array]:
    paths = find_images(directory)
    images = {path.stem: _crop_centre(read_grey(path), profile.test_crop_side) for path in paths}
    if len(images) < len(paths):
        raise ValueError(f"two images in {directory} have the same name before the suffix")
    return images


def compute_metrics(image: Array, clean: Array) -> dict[str, float]:
    """The peak of the PSNR is the range of `clean`, and the signal power of the SNR its variance."""
    mean_squared_error = float(np.mean(np.square(image - clean, dtype=float)))
    ssim = structural_similarity(image, clean, data_range=1, gaussian_weights=True, use_sample_covariance=False)
    return {
        "SSIM": float(ssim),
        "PSNR": 10 * np.log10(float(np.ptp(clean)) ** 2 / mean_squared_error),
        "SNR": 10 * np.log10(float(clean.var()) / mean_squared_error),
    }


class Measurements:
    """Measurements on demand. Those that an earlier run cached in the output directory are read back."""

    def __init__(
        self,
        training_directory: Path,
        test_directory: Path,
        output_directory: Path,
        profile: Profile,
        log: Callable[[str], None],
    ) -> None:
        self.profile = profile
        self.training_images = _read_training_images(training_directory, profile)
        self.test_images = _read_test_images(test_directory, profile)
        self.first_image_name = next(iter(self.test_images))
        self._cache_directory = output_directory / "runs"
        self._log = log
        if output_directory.exists() and any(output_directory.iterdir()) and not self._cache_directory.is_dir():
            raise ValueError(f"{output_directory} holds other files; choose a new or empty directory")
        self._cache_directory.mkdir(parents=True, exist_ok=True)
        pixels = b"".join(image.tobytes() for image in [*self.training_images, *self.test_images.values()])
        digest = hashlib.sha256(repr((profile, list(self.test_images))).encode() + pixels).hexdigest()
        if self._load_or_measure("inputs", lambda: digest) != digest:
            raise ValueError(
                f"{output_directory} holds a run on other images or with another profile; choose a new directory"
            )

    def _load_or_measure(self, key: str, run_measurement: Callable[[], Any]) -> Any:
        path = self._cache_directory / f"{key}.json"
        if not path.exists():
            self._log(key)
            text = json.dumps(run_measurement())
            with open_atomically(path) as file:
                file.write(text.encode())
        return json.loads(path.read_text())

    def _get_bank_path(self, category: str, size: int) -> Path:
        return self._cache_directory / f"{category}-{size}.npz"

    def _learn_bank(
        self, category: str, image_count: int, filter_count: int, size: int, max_iter: int, cg_tol: float
    ) -> LearnResult:
        return learn(
            self.training_images[:image_count],
            filter_count,
            size,
            _LEARNING_LAM,
            kind=LEARNED_KINDS[category],
            method="split",
            boundary="wrap",
            tol=0,
            max_iter=max_iter,
            cg_tol=cg_tol,
        )

    def measure_objectives(self, category: str, size: int) -> list[float]:
        """Learn and save a bank, and return its objective after each iteration."""

        def run_measurement() -> list[float]:
            image_count = len(self.training_images)
            max_iter = self.profile.iteration_count
            result = self._learn_bank(
                category, image_count, self.profile.filter_count, size, max_iter, CG_TOLERANCES[0]
            )
            result.bank.save(self._get_bank_path(category, size))
            return result.history.objective.tolist()

        return self._load_or_measure(f"learning {category}-{size}", run_measurement)

    def get_bank(self, category: str, size: int) -> Bank:
        if category == "apr-sep":  # the basis is coded directly, as in equation 2.15
            dense = self.get_bank("non-sep", size)
            return approximate(dense, self.profile.filter_count, method="svd", preserve_sum=False).bank.basis
        self.measure_objectives(category, size)
        return load(self._get_bank_path(category, size))

    def degrade_image(self, task: str, image_name: str) -> tuple[Array, Array | None]:
        """A test image with noise and no weights, or unchanged with weights that discard half of its pixels."""
        clean = self.test_images[image_name]
        rng = np.random.default_rng(0)
        if task == "denoising":
            return clean + _NOISE_SIGMA * rng.standard_normal(clean.shape, np.float32), None
        return clean, rng.random(clean.shape) < 0.5

    def measure_lam_grid(self, task: str, category: str, size: int, image_name: str) -> list[dict[str, float]]:
        """The metrics and the time for each lam of the task's grid, each warm-started from the previous one."""

        def run_measurement() -> list[dict[str, float]]:
            bank = self.get_bank(category, size)
            image, weights = self.degrade_image(task, image_name)
            max_iter = 5 if weights is None else 10
            result: EncodeResult | None = None
            records = []
            for lam in self.profile.lam_grids[task]:
                start = time.perf_counter()
                result = encode(image, bank, lam, weights=weights, init=result, tol=0, max_iter=max_iter)
                seconds = time.perf_counter() - start
                restored = result.reconstruct()
                if weights is not None:
                    restored = np.where(weights, image, restored)
                metrics = compute_metrics(restored, self.test_images[image_name])
                records.append({"lam": lam, "seconds": seconds, **metrics})
            return records

        return self._load_or_measure(f"{task} {image_name} {category}-{size}", run_measurement)

    def measure_coding_seconds(self, category: str, size: int, solver: str) -> float:
        """The time to denoise the first test image to the default tolerance."""

        def run_measurement() -> float:
            bank = self.get_bank(category, size)
            image, _ = self.degrade_image("denoising", self.first_image_name)
            encode(image, bank, TIMING_LAM, solver=solver, tol=0, max_iter=4)  # loads the kernels
            start = time.perf_counter()
            encode(image, bank, TIMING_LAM, solver=solver)
            return time.perf_counter() - start

        return self._load_or_measure(f"timing {solver} {category}-{size}", run_measurement)

    def measure_iteration_seconds(self, category: str, image_count: int, filter_count: int, cg_tol: float) -> float:
        """The median time of the first iterations of learning."""

        def run_measurement() -> float:
            size = self.profile.figure_filter_size
            max_iter = self.profile.timed_iteration_count
            result = self._learn_bank(category, image_count, filter_count, size, max_iter, cg_tol)
            return float(np.median(np.diff(result.history.seconds)))

        return self._load_or_measure(
            f"timing {category} {image_count} images {filter_count} filters {cg_tol}", run_measurement
        )
