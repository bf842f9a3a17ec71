"""Slow, obvious versions that the kernels are held to, and small test problems."""

import numpy as np
import pytest
from hypothesis import strategies as st
from scipy import signal
from skimage import data

import fastsep as fs

SEEDS = st.sampled_from(range(1000))  # st.integers would also draw constants from the source, and so vary with it
PAD_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"}


def convolve(image, kernel, mode):
    """ndimage's convolution, also where the kernel is several times the image."""
    padded = np.pad(image.astype(float), [((taps - 1) // 2, taps // 2) for taps in kernel.shape], PAD_MODES[mode])
    return signal.convolve(padded, kernel.astype(float), "valid")


def synthesize(filters, maps, boundary):
    return sum(convolve(codes, kernel, boundary) for codes, kernel in zip(maps, filters, strict=True))


def analyze(filters, image, boundary):
    padded = np.pad(image.astype(float), [(taps // 2, (taps - 1) // 2) for taps in filters.shape[1:]], boundary)
    return np.stack([signal.correlate(padded, kernel.astype(float), "valid") for kernel in filters])


def compute_certificate(filters, image, maps, lam, boundary, weights=1.0, l1_weights=1.0, positive=False):
    """The objective and the relative duality gap of these maps."""
    residual = image - synthesize(filters, maps, boundary)
    objective = 0.5 * np.sum(weights * residual**2) + lam * np.sum(l1_weights * np.abs(maps))
    correlations = analyze(filters, weights * residual, boundary) / l1_weights
    theta = residual * min(1, lam / max((correlations if positive else np.abs(correlations)).max(), 1e-300))
    dual = np.sum(weights * theta * image) - 0.5 * np.sum(weights * theta**2)
    return objective, (objective - dual) / objective


def create_random_chain(size, rng, dtype=np.float64):
    """Up to three kernels at random, perhaps repeated, offsets, which together fit `size`."""
    depth, size = rng.integers(1, 4), np.array(size)
    low = -(size // 2 // depth)
    high = (size - 1) // 2 // depth
    supports = [rng.integers(low, high + 1, (rng.integers(1, 8), len(size))) for _ in range(depth)]
    return fs.Chain(supports, [(rng.standard_normal(len(s)) / len(s) ** 0.5).astype(dtype) for s in supports], -1.5)


def create_random_bank(kind, n_filters, size, rng, dtype=np.float64):
    def draw_array(*shape):
        return (rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(dtype)

    if kind == "dense":
        return fs.DenseBank(draw_array(n_filters, *size))
    if kind == "chain":
        return fs.ChainBank([create_random_chain(size, rng, dtype) for _ in range(n_filters)], size)
    if kind == "mixed":
        return fs.MixedBank(create_random_bank("separable", 5, size, rng, dtype), draw_array(n_filters, 5))
    return fs.SeparableBank(*(draw_array(n_filters, taps) for taps in size))


def load_photo(height=96, width=112):
    return data.camera()[100 : 100 + height, 200 : 200 + width].astype(np.float32) / 255


def compute_psnr(image, clean, peak=1.0):
    return 10 * np.log10(peak**2 / np.mean((np.asarray(image, float) - clean) ** 2))


def match_filters(planted, learned):
    """For each planted filter, its best correlation with a learned one, up to shift and sign."""
    units = [kernel / np.linalg.norm(kernel) for kernel in planted.to_dense()]
    return np.array([max(np.abs(signal.correlate(a, b)).max() for b in learned.to_dense()) for a in units])


def create_planted_images(bank, shapes, rng, density=0.003):
    sizes = [(len(bank), *shape) for shape in shapes]
    return [bank.synthesize((rng.random(size) < density) * rng.standard_normal(size), "wrap") for size in sizes]


_TAP_INDICES = np.arange(24)
WAVELETS = fs.DenseBank(np.sin([1.2 * _TAP_INDICES, 0.6 * _TAP_INDICES + 0.08 * _TAP_INDICES**2]) * np.hanning(24) / 2)


def synthesize_recording(rng, length=20_000, sigma=0.02):
    """A float32 signal with each of `WAVELETS` about once in 250 samples, and white noise."""
    maps = (rng.random((2, length)) < 0.004) * rng.uniform(1, 2, (2, length))
    return rng.normal(WAVELETS.synthesize(maps), sigma).astype(np.float32)


def build_synthesis_matrix(bank, shape, boundary):
    """D as a dense matrix, from flat `(K, *shape)` maps to a flat image, which is `(C, *shape)` with channels."""
    impulses = np.eye(np.prod(shape)).reshape(-1, *shape)
    filters = bank.to_dense().reshape(len(bank), -1, *bank.size)
    columns = [
        np.ravel([convolve(impulse, kernel, boundary) for kernel in kernels])
        for kernels in filters
        for impulse in impulses
    ]
    return np.stack(columns, axis=1)


def assert_certifies_optimum(result, optimum, rel):
    assert result.converged
    assert result.objective == pytest.approx(optimum, rel=rel)
    assert ((1 - result.history.gap) * result.history.objective).max() <= optimum * (1 + 1e-8)
