"""The filter update alone."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from skimage import data
from sporco.admm import ccmod

import fastsep as fs


def draw_maps(shape, rng):
    return (rng.random(shape) < 0.03) * rng.standard_normal(shape)


def draw_unit_norm_bank(kind, size, rng):
    factors = [rng.standard_normal((3, length)) for length in size]
    filters = fs.SeparableBank(*factors).to_dense() if kind == "separable" else rng.standard_normal((3, *size))
    return filters / np.sqrt(np.square(filters).sum(axis=tuple(range(1, filters.ndim)), keepdims=True))


@pytest.mark.parametrize("kind", ["separable", "dense"])
@pytest.mark.parametrize(
    ("size", "shapes"), [((4, 5), [(30, 33), (41, 20)]), ((9,), [(500,)]), ((3, 3, 2), [(12,) * 3])]
)
def test_planted_filters_are_recovered_despite_unknown_pixels(kind, size, shapes, rng):
    filters = draw_unit_norm_bank(kind, size, rng)
    maps = [draw_maps((3, *shape), rng) for shape in shapes]
    images = [reference.synthesize(filters, image_maps, "constant").astype(np.float32) for image_maps in maps]
    images[0][:3] = np.nan
    result = fs.fit_filters(images, list(map(fs.Codes.from_dense, maps)), size, kind=kind, lowpass=None)
    assert result.converged
    assert (result.bank.kind, result.bank.dtype) == (kind, np.float32)
    assert_allclose(result.bank.to_dense(), filters, atol=1e-3)


@pytest.mark.parametrize("scale", [1, 1e-30])
def test_codes_of_a_stack_with_channels_give_filters_with_channels(scale, rng):
    bank = fs.DenseBank(draw_unit_norm_bank("dense", (2, 7), rng), multichannel=True)
    maps = scale * draw_maps((3, 4, 300), rng)
    recordings = bank.synthesize(maps, channel_axis=(0, 1)).astype(np.float32)
    result = fs.fit_filters(recordings, maps, 7, kind="dense", lowpass=None, channel_axis=(0, 1))
    assert_allclose(result.bank.to_dense(), bank.to_dense(), atol=1e-3)


@pytest.mark.parametrize("bank_name", ["dense-8", "colour-8"])
def test_objective_is_the_residual_of_the_codes_and_below_that_of_their_bank(bank_name):
    photo = data.astronaut()[60:124, 170:242]
    coded = fs.encode(photo, fs.pretrained(bank_name), channel_axis=-1)
    result = fs.fit_filters([photo], [coded], init=coded.bank)
    assert result.bank.n_channels == coded.bank.n_channels
    residual = photo - coded.low - result.bank.synthesize(coded.codes)
    assert result.objective == pytest.approx(np.square(residual).sum() / 2, rel=1e-4)
    assert result.objective < 0.95 * np.square(photo - coded.reconstruct()).sum() / 2
    assert result.encode(photo, channel_axis=-1).objective < coded.objective


@pytest.mark.parametrize("zero_mean", [False, True])
def test_optimum_equals_that_of_sporco(zero_mean, rng):
    """The planted filters have norm 2, so the unit ball's optimum lies on the sphere, and the problem is convex."""
    maps = draw_maps((3, 2, 24, 24), rng)
    planted = fs.DenseBank(2 * draw_unit_norm_bank("dense", (5, 5), rng))
    images = planted.synthesize(maps, "wrap", channel_axis=0) + 0.1 * rng.standard_normal((2, 24, 24))
    result = fs.fit_filters(
        images, maps, 5, kind="dense", boundary="wrap", lowpass=None, zero_mean=zero_mean, channel_axis=0
    )
    peer_maps = np.roll(maps, -2, (2, 3)).transpose(2, 3, 1, 0)[:, :, None]
    options = ccmod.ConvCnstrMOD_IterSM.Options(
        {"MaxMainIter": 300, "RelStopTol": 1e-7, "rho": 30, "AutoRho": {"Enabled": False}, "ZeroMean": zero_mean}
    )
    peer = ccmod.ConvCnstrMOD_IterSM(peer_maps, images.transpose(1, 2, 0), (5, 5, 3), options, dimK=1)
    peer.solve()
    assert_allclose(result.bank.to_dense(), fs.DenseBank.from_sporco(peer.getdict()).to_dense(), atol=1e-3)
    assert result.objective == pytest.approx(peer.getitstat().DFid[-1], rel=1e-4)


def test_filter_without_codes_keeps_its_initial_taps_within_the_support(rng):
    init = fs.DenseBank(draw_unit_norm_bank("dense", (6,), rng))
    maps = draw_maps((3, 400), rng) * [[1], [1], [0]]
    support = np.arange(6) < [[3], [6], [6]]
    filters = fs.fit_filters(rng.standard_normal(400), maps, init=init, support=support).bank.to_dense()
    assert not filters[~support].any()
    assert_allclose(filters[2], init.filters[2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"codes": [np.ones((2, 9, 8))]}, r"shape \(9, 9\), which does not match its codes of shape \(2, 9, 8\)"),
        ({"codes": []}, "images has 1 entries and codes 0"),
        ({"images": [np.ones((9, 9))] * 2, "codes": [np.ones((2, 9, 9)), np.ones((3, 9, 9))]}, r"images\[1\] has"),
        ({"init": fs.DenseBank(np.ones((5, 3, 3)))}, "does not match n_filters=2"),
        ({"weights": [1, 2]}, "weights has 2 entries for 1 images"),
        ({"multichannel": True}, "codes without the images' channel axis"),
        ({"kind": "chain"}, "kind must be"),
    ],
)
def test_mismatch_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        fs.fit_filters(**{"images": [np.ones((9, 9))], "codes": [np.ones((2, 9, 9))], "size": 3} | arguments)
