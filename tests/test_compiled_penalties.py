"""A penalty that is defined outside the package, as docs/architecture.md shows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.testing import assert_allclose

import fastsep as fs
from fastsep.penalties.base import Penalty, soft_threshold


def define_scaled_l1(factor):
    class ScaledParameters(NamedTuple):
        def compute_value(self, magnitude, lam):
            return factor * lam * magnitude

        def apply_prox(self, magnitude, lam, step):
            return soft_threshold(magnitude, factor * step * lam)

    @dataclass(frozen=True)
    class Scaled(Penalty):
        def get_parameters(self, dtype):
            return ScaledParameters()

    return Scaled()


def test_a_redefined_penalty_runs_its_own_code():
    signal = np.linspace(-3, 3, 31, dtype=np.float32)
    for factor in 1.0, 2.0:
        result = fs.encode(signal, fs.DenseBank([[1.0]]), 0.5, penalty=define_scaled_l1(factor), lowpass=None, tol=1e-4)
        expected = np.sign(signal) * np.maximum(np.abs(signal) - 0.5 * factor, 0)
        assert_allclose(result.codes.to_dense()[0], expected, atol=1e-3)
