"""Learning filters that span the channels."""

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal
from skimage import data, io

import fastsep as fs
from fastsep.cli.main import main

for_all_methods = pytest.mark.parametrize("method", ["working-set", "online", "apg", "split"])
for_both_kinds = pytest.mark.parametrize("kind", ["separable", "dense"])
PIXELS = [data.astronaut()[60:130, 170:250], data.coffee()[100:160, 300:370]]
PHOTOS = [pixels / np.float32(255) for pixels in PIXELS]
COLOR = {"channel_axis": -1, "multichannel": True}


def learn_briefly(images, size=5, **options):
    return fs.learn(images, 4, size, **{"tol": 0, "max_iter": 6} | options)


def plant_recordings(rng):
    """Two rank-1 atoms, and `(n, channels, length)` signals of them with positive codes."""
    waveforms = rng.standard_normal((2, 16)) * np.hanning(16)
    bank = fs.SeparableBank(waveforms / np.linalg.norm(waveforms, axis=1, keepdims=True), channels=np.eye(2, 5) + 0.4)
    maps = (rng.random((2, 6, 3000)) < 0.004) * rng.uniform(1, 2, (2, 6, 3000))
    return bank, bank.synthesize(maps, channel_axis=(0, 1)).astype(np.float32)


def match_filters(planted, learned):
    """For each planted filter, its largest signed correlation with a learned one, over all shifts in time."""
    return [
        max(sum(map(signal.correlate, expected, actual, strict=True)).max() for actual in learned.to_dense())
        / np.linalg.norm(expected)
        for expected in planted.to_dense()
    ]


@for_both_kinds
def test_planted_atoms_are_recovered_with_their_signs(kind, rng):
    planted, recordings = plant_recordings(rng)
    result = fs.learn(recordings, 4, 20, kind=kind, lowpass=None, positive=True, channel_axis=1, multichannel=True)
    assert (result.bank.kind, result.bank.size, result.bank.n_channels) == (kind, (20,), 5)
    assert min(match_filters(planted, result.bank)) > 0.98


@for_all_methods
@for_both_kinds
def test_every_method_learns_color_filters(method, kind):
    def compute_objective(result):
        return sum(result.encode(photo, channel_axis=-1, tol=0.01).objective for photo in PHOTOS)

    options = {"lam": 0.1, "kind": kind, **COLOR}
    result = learn_briefly(PHOTOS, method=method, max_iter=120, **options)
    assert (result.bank.kind, result.bank.n_channels) == (kind, 3)
    assert_allclose(np.linalg.norm(result.bank.to_dense().reshape(4, -1), axis=1), 1, atol=1e-5)
    objective = compute_objective(result)
    assert result.objective == pytest.approx(objective, rel=0.03)
    assert objective < 1.06 * learn_briefly(PHOTOS, max_iter=60, **options).objective
    assert objective < 0.8 * compute_objective(learn_briefly(PHOTOS, max_iter=0, **options))


@for_all_methods
def test_resuming_gives_the_same_bank(method, tmp_path):
    options = {"method": method, **COLOR}
    for max_iter in 2, 6:
        resumed = learn_briefly(PHOTOS, max_iter=max_iter, checkpoint=tmp_path / "run.npz", **options)
    assert_array_equal(resumed.bank.to_dense(), learn_briefly(PHOTOS, **options).bank.to_dense())
    with pytest.raises(ValueError, match="n_channels was 3, not None"):
        learn_briefly(PHOTOS, method=method, channel_axis=-1, checkpoint=tmp_path / "run.npz")


@pytest.mark.parametrize("method", ["working-set", "online"])
def test_layout_and_source_do_not_change_the_bank(method, tmp_path):
    expected = learn_briefly(PIXELS, method=method, **COLOR).bank.to_dense()
    for index, pixels in enumerate(PIXELS):
        io.imsave(tmp_path / f"{index}.png", pixels)
    for images, channel_axis in (tmp_path, None), (iter(PIXELS), 2), ([np.moveaxis(p, -1, 0) for p in PIXELS], 0):
        bank = learn_briefly(images, method=method, channel_axis=channel_axis, multichannel=True).bank
        assert_allclose(bank.to_dense(), expected, atol=1e-4)


def test_small_images_give_the_objective_of_their_stack():
    patches = np.stack([PHOTOS[0][top : top + 20, :24] for top in range(0, 50, 10)])
    assert learn_briefly(list(patches), **COLOR).objective == pytest.approx(
        learn_briefly(patches, (5, 5), **COLOR).objective, rel=1e-3
    )


def test_strong_channel_keeps_its_ratio_beside_a_strong_image_and_unknown_pixels(rng):
    recordings = plant_recordings(rng)[1][:, :1] * np.float32([[1], [1], [30]])
    recordings[0] *= 100
    recordings[1, 2, 100:400] = np.nan
    filters = fs.learn(recordings, 2, 20, lowpass=None, channel_axis=1, multichannel=True).bank.to_dense()
    norms = np.linalg.norm(filters, axis=2)
    assert_allclose(norms[:, 2] / norms[:, 0], 30, rtol=0.1)


def test_init_with_channels_implies_multichannel():
    first = learn_briefly(PHOTOS, kind="dense", **COLOR)
    second = fs.learn(PHOTOS, init=first.bank, channel_axis=-1, tol=0, max_iter=10)
    assert (second.bank.kind, second.bank.n_channels) == ("dense", 3)
    assert second.objective < first.objective


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channel_axis": None, "size": (5, 5)}, "need a channel axis"),
        ({"images": [PHOTOS[0], PHOTOS[1][..., :2]]}, r"3 channels, but images\[1\] .* has 2"),
        ({"init": fs.DenseBank(np.ones((4, 2, 5, 5)), multichannel=True)}, "2 channels, but the images have 3"),
        ({"init": fs.DenseBank(np.ones((4, 5, 5)))}, "needs filters with channels"),
        ({"kind": "chain"}, "have no channels"),
    ],
)
def test_mismatch_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        learn_briefly(**{"images": PHOTOS, **COLOR} | options)


@pytest.mark.parametrize("fit_method", ["fit", "partial_fit"])
def test_estimator_codes_and_reconstructs_recordings(fit_method, rng):
    _, recordings = plant_recordings(rng)
    model = fs.ConvolutionalDictionaryLearning(3, 20, multichannel=True, positive=True, transform_lam=0.02)
    for _ in range(1 if fit_method == "fit" else 30):
        getattr(model, fit_method)(recordings)
    assert model.components_.shape == (3, 5, 20)
    features = model.transform(recordings)
    assert features.shape == (6, (3 + 5) * 3000) == (6, len(model.get_feature_names_out()))
    assert features[:, : 3 * 3000].min() == 0
    assert np.linalg.norm(model.inverse_transform(features) - recordings) < 0.2 * np.linalg.norm(recordings)


def test_estimator_refuses_trailing_channels():
    with pytest.raises(ValueError, match="move the channels to axis 1"):
        fs.ConvolutionalDictionaryLearning(3, 5, multichannel=True).fit(PHOTOS[0][None])


def test_command_learns_color_filters(tmp_path):
    io.imsave(tmp_path / "photo.png", PIXELS[0])
    arguments = [
        "learn",
        tmp_path / "photo.png",
        "--multichannel",
        "--filters",
        4,
        "--size",
        5,
        "-o",
        tmp_path / "b.npz",
    ]
    assert CliRunner().invoke(main, list(map(str, arguments))).exit_code == 0
    assert_array_equal(fs.load(tmp_path / "b.npz").to_dense(), fs.learn(PIXELS[:1], 4, 5, **COLOR).bank.to_dense())
