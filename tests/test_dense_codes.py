"""The method of multipliers, with which the working set solves for dense codes."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_array_equal

import fastsep as fs
from fastsep.coding.solvers import multipliers

BANK = fs.pretrained()[:8]
PHOTO = reference.load_photo(40, 90)
IMAGE = PHOTO - fs.encode(PHOTO, BANK, 1.0, tol=0, max_iter=0).low
LAM = 0.02 * float(IMAGE.std())
WEIGHTS = np.random.default_rng(0).uniform(-0.3, 2, IMAGE.shape).clip(0)


def encode_image(image=IMAGE, **options):
    return fs.encode(image, BANK, LAM, lowpass=None, **options)


@pytest.mark.parametrize(("boundary", "weights"), [("wrap", None), ("constant", WEIGHTS)])
def test_each_objective_is_that_of_the_codes_and_each_gap_is_a_bound(boundary, weights):
    def compute_certificate(result):
        maps = result.codes.to_dense()
        return reference.compute_certificate(
            BANK.to_dense(), IMAGE, maps, LAM, boundary, 1.0 if weights is None else weights
        )

    result = encode_image(boundary=boundary, weights=weights, tol=2e-3)
    optimum, gap = compute_certificate(result)
    assert result.converged
    assert gap < 0.01
    assert ((1 - result.history.gap) * result.history.objective <= optimum * (1 + 1e-5)).all()
    for iteration_count in 20, 51:  # the second is after the residual is recomputed
        early = encode_image(boundary=boundary, weights=weights, tol=0, max_iter=iteration_count)
        assert early.objective == pytest.approx(compute_certificate(early)[0], rel=1e-4)
    assert encode_image(boundary=boundary, weights=weights).objective < 1.002 * optimum


def test_dense_codes_converge_faster_than_without_multipliers(monkeypatch):
    options = {"boundary": "wrap", "tol": 0, "max_iter": 35}
    result = encode_image(**options)
    monkeypatch.setattr(multipliers, "MIN_DENSITY", np.inf)
    plain = encode_image(**options)  # its later sweeps have twice as many epochs
    assert result.objective < plain.objective
    assert result.gap < plain.gap / 3


def test_dense_and_sparse_images_of_a_stack_are_solved_as_on_their_own():
    stack = np.stack([IMAGE, IMAGE / 100, 0 * IMAGE])
    options = {"tol": 0, "max_iter": 30}
    maps = encode_image(stack, channel_axis=0, **options).codes.to_dense()
    for index, image in enumerate(stack):
        assert_array_equal(maps[:, index], encode_image(image, **options).codes.to_dense())
