"""The experiment of Chabiron et al. (section 4), and the error against the tap count for three more atoms."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import special

from fastsep._types import Array
from fastsep.chains.fit import ChainResult, fit_chain
from fastsep.chains.supports import dilated_supports
from fastsep.experiments.figures import draw_image, draw_panels, save_figure

_ATOM_SIDE = 64


class DilatedLayout(NamedTuple):
    """The arguments of `dilated_supports`, for images."""

    depth: int
    size: int

    @property
    def tap_count(self) -> int:
        return self.depth * self.size**2


class CosineProblem(NamedTuple):
    """Equation 1: `image = atom * code + noise`."""

    atom: Array
    code: Array
    image: Array


class SupportComparison(NamedTuple):
    dilated_psnr: float
    chosen_psnr: float


DILATED_LAYOUTS = [DilatedLayout(depth, size) for depth, size in ((3, 3), (5, 3), (8, 3), (4, 5), (7, 5))]


def create_cosine_problem(frequency: tuple[int, int], seed: int, side: int = _ATOM_SIDE) -> CosineProblem:
    """The code is Bernoulli-Gaussian with density 0.1, and the noise has variance 0.5."""
    rng = np.random.default_rng(seed)
    atom = np.cos(2 * np.pi * np.tensordot(frequency, np.indices((side, side)), 1) / side)
    code = (rng.random(atom.shape) < 0.1) * rng.standard_normal(atom.shape)
    clean_image = np.fft.irfft2(np.fft.rfft2(atom) * np.fft.rfft2(code), atom.shape)
    return CosineProblem(atom, code, clean_image + np.sqrt(0.5) * rng.standard_normal(atom.shape))


def compute_atom_psnr(result: ChainResult, atom: Array) -> float:
    """The peak is the atom's range."""
    mean_squared_error = np.mean(np.square(result.chain.to_dense(atom.shape) - atom))
    return float(10 * np.log10(np.ptp(atom) ** 2 / mean_squared_error))


def _evaluate_hann_window(position: Array) -> Array:
    return np.cos(np.pi / 2 * position.clip(-1, 1)) ** 2


def create_atoms() -> dict[str, Array]:
    """Periodic atoms with their origin at index 0."""
    coordinates = np.fft.fftfreq(_ATOM_SIDE, 1 / _ATOM_SIDE)
    y, x = np.meshgrid(coordinates, coordinates, indexing="ij")
    radius = np.hypot(y, x)
    angle_from_wedge = (np.arctan2(y, x) - 0.5 + np.pi / 2) % np.pi - np.pi / 2
    radial_window = _evaluate_hann_window(np.log2(radius.clip(1e-9) / 10))
    angular_window = _evaluate_hann_window(angle_from_wedge / 0.45)
    airy_argument = 0.6 * radius + 1e-9
    return {
        "wavelet": (1 - radius**2 / 32) * np.exp(-(radius**2) / 32),  # Ricker's
        "curvelet": np.fft.ifft2(radial_window * angular_window).real,
        "Airy pattern": np.square(2 * special.j1(airy_argument) / airy_argument),
    }


def compare_supports(atom: Array, layout: DilatedLayout) -> SupportComparison:
    """Fit `atom` on the paper's supports, and on chosen ones with as many taps."""
    dilated = fit_chain(atom, supports=dilated_supports(*layout), preserve_sum=False)
    chosen = fit_chain(atom, taps=layout.tap_count, preserve_sum=False)
    return SupportComparison(compute_atom_psnr(dilated, atom), compute_atom_psnr(chosen, atom))


def _write_comparison(target: Array, approximation: Array, title: str, path: Path) -> None:
    figure, (left_panel, right_panel) = draw_panels(1, 2)
    value_range = target.min(), target.max()
    draw_image(left_panel, target, title, value_range)
    draw_image(right_panel, approximation, "Its approximation", value_range)
    save_figure(figure, path)


def _write_cosine_figures(output_directory: Path, log: Callable[[str], None]) -> None:
    atom, code, image = create_cosine_problem((2, 5), seed=0)
    result = fit_chain(image, code, supports=dilated_supports(7, 5))
    log(f"cosine: {result.chain}, {compute_atom_psnr(result, atom):.1f} dB")
    _write_comparison(image, result.chain.convolve(code, "wrap"), "Cosine image y", output_directory / "figure-1.png")
    _write_comparison(atom, result.chain.to_dense(atom.shape), "Cosine atom", output_directory / "figure-2.png")


def _write_tap_count_figure(path: Path, layouts: list[DilatedLayout], log: Callable[[str], None]) -> None:
    atoms = create_atoms()
    figure, panels = draw_panels(2, len(atoms))
    tap_counts = [layout.tap_count for layout in layouts]
    for column, (name, atom) in enumerate(atoms.items()):
        comparisons = [compare_supports(atom, layout) for layout in layouts]
        for tap_count, (dilated, chosen) in zip(tap_counts, comparisons, strict=True):
            log(f"{name}, {tap_count} taps: {dilated:.1f} dB on dilated supports, {chosen:.1f} dB on chosen ones")
        draw_image(panels[column], np.fft.fftshift(atom), name, (atom.min(), atom.max()))
        curve_panel = panels[len(atoms) + column]
        curve_panel.legend(curve_panel.plot(tap_counts, np.array(comparisons), "o-"), ["dilated", "chosen"])
        curve_panel.set(xlabel="taps", ylabel="PSNR of the atom, dB")
    save_figure(figure, path)


def run_chain_experiments(output_directory: Path, quick: bool, log: Callable[[str], None]) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    _write_cosine_figures(output_directory, log)
    layouts = DILATED_LAYOUTS[:1] if quick else DILATED_LAYOUTS
    _write_tap_count_figure(output_directory / "error-against-taps.png", layouts, log)
    log(f"Wrote the figures to {output_directory}")
