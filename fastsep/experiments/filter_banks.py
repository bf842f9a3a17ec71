"""Classical filter banks as arrays, for the manual's examples, the tests and the benchmarks."""

import itertools
import math

import numpy as np
from numpy.polynomial.hermite_e import HermiteE
from scipy import special

from fastsep._types import Array
from fastsep.backends.filter_structure import multiply_factors


def _compute_gaussian_derivative(coordinates: Array, sigma: float, order: int) -> Array:
    standardized = coordinates / sigma
    gaussian = np.exp(-np.square(standardized) / 2) / (sigma * math.sqrt(2 * math.pi))
    return np.asarray(HermiteE.basis(order)(standardized) * gaussian / (-sigma) ** order)


def _rotate_grid(side: int, angle: float) -> tuple[Array, Array]:
    """The coordinates along and across the direction `angle` of a centred square grid."""
    rows, columns = np.indices((side, side)) - side // 2
    return columns * math.cos(angle) + rows * math.sin(angle), rows * math.cos(angle) - columns * math.sin(angle)


def create_leung_malik_filters() -> Array:
    """`(48, 49, 49)`, of unit l1 norm: 18 edges, 18 bars and 8 Laplacians with zero sums, then 4 Gaussians."""
    filters = []
    for order, sigma, orientation in itertools.product((1, 2), math.sqrt(2) ** np.arange(1, 4), range(6)):
        along, across = _rotate_grid(49, orientation * math.pi / 6)
        envelope = _compute_gaussian_derivative(along, 3 * sigma, 0)
        filters.append(envelope * _compute_gaussian_derivative(across, sigma, order))
    radii = np.hypot(*_rotate_grid(49, 0))
    sigmas = math.sqrt(2) ** np.arange(1, 5)
    filters += [
        (np.square(radii / sigma) - 2) * np.exp(-np.square(radii / sigma) / 2) for sigma in (*sigmas, *3 * sigmas)
    ]
    filters = [taps - taps.mean() for taps in filters]
    filters += [np.exp(-np.square(radii / sigma) / 2) for sigma in sigmas]
    return np.stack([taps / np.abs(taps).sum() for taps in filters])


def create_gabor_filters(side: int = 49) -> Array:
    """`(24, side, side)` complex filters with isotropic envelopes: 4 frequencies of 6 orientations, one octave wide."""
    filters = []
    for frequency, orientation in itertools.product((0.07, 0.12, 0.2, 0.33), range(6)):
        along, across = _rotate_grid(side, orientation * math.pi / 6)
        sigma = 0.56 / frequency
        envelope = _compute_gaussian_derivative(along, sigma, 0) * _compute_gaussian_derivative(across, sigma, 0)
        filters.append(envelope * np.exp(2j * math.pi * frequency * along))
    return np.stack(filters)


def create_gaussian_derivatives(sigmas: tuple[float, ...], ndim: int = 2) -> Array:
    """For each of the `sigmas`, a Gaussian and its derivatives up to order 2, out to 4 times the largest sigma."""
    radius = math.ceil(4 * max(sigmas))
    coordinates = np.arange(-radius, radius + 1)
    all_orders = sorted((orders for orders in itertools.product(range(3), repeat=ndim) if sum(orders) <= 2), key=sum)
    filters = [
        multiply_factors([_compute_gaussian_derivative(coordinates, sigma, order)[None] for order in orders])
        for sigma, orders in itertools.product(sigmas, all_orders)
    ]
    return np.concatenate(filters)


def create_airy_psf(side: int = 127, first_zero_radius: float = 12) -> Array:
    """The intensity pattern of a circular aperture, with a sum of one."""
    arguments = np.maximum(np.hypot(*_rotate_grid(side, 0)) * special.jn_zeros(1, 1)[0] / first_zero_radius, 1e-9)
    intensity = np.square(special.j1(arguments) / arguments)
    return np.asarray(intensity / intensity.sum())
