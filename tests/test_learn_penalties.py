"""Learning under the penalties and the absolute loss of `encode`."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_array_equal
from skimage import data

import fastsep as fs
from fastsep.penalties import ElasticNet, Garrote, Joint, SmoothMaps

PHOTO = data.astronaut()[60:124, 170:242] / np.float32(255)


class LastAxisSparsity:
    """`mu` times the sum of the l2 norms along the last axis of the maps, which for `PHOTO` is `Joint(mu)`."""

    def __init__(self, mu):
        self.mu = mu
        self.shapes = set()

    def compute_value(self, maps):
        self.shapes.add(maps.shape)
        return self.mu * np.linalg.norm(maps, axis=-1).sum()

    def apply_prox(self, maps, step):
        norms = np.linalg.norm(maps, axis=-1, keepdims=True)
        return maps * (1 - step * self.mu / np.maximum(norms, step * self.mu))


def learn_briefly(images=PHOTO, **options):
    defaults = {"n_filters": 4, "size": 5, "lam": 0.05, "tol": 0, "max_iter": 100, "channel_axis": -1}
    return fs.learn(images, **defaults | options)


@pytest.mark.parametrize(
    "options",
    [
        *({"penalty": ElasticNet(1), "method": method} for method in ("working-set", "online", "apg", "split")),
        {"penalty": SmoothMaps([0, 0.5, 1, 2]), "method": "online"},
        {"penalty": [Joint(0.1), SmoothMaps(0.3)]},
        {"penalty": Joint(0.1), "multichannel": True},
        {"penalty": Garrote(1)},
        {"loss": "absolute", "lam": None},
        {"loss": "absolute", "lam": 1.5, "penalty": ElasticNet(5), "multichannel": True, "weights": PHOTO + 0.1},
    ],
    ids=lambda options: " ".join(str(value)[:11] for value in options.values()),
)
def test_learner_minimises_the_objective_of_encode(options):
    def compute_objective(result):
        return result.encode(PHOTO, weights=options.get("weights"), channel_axis=-1, tol=0.01).objective

    result = learn_briefly(**options)
    objective = compute_objective(result)
    assert result.objective == pytest.approx(objective, rel=0.02)
    assert objective < 0.95 * compute_objective(learn_briefly(max_iter=0, **options))


@pytest.mark.parametrize("options", [{"lam": 0.05, "penalty": Joint(0.1)}, {"lam": None, "loss": "absolute"}], ids=str)
def test_objective_follows_the_units(options):
    scale = 2.0**-80
    is_absolute = "loss" in options
    scaled_options = options if is_absolute else {"lam": 0.05 * scale, "penalty": Joint(0.1 * scale)}
    actual = learn_briefly(PHOTO * np.float32(scale), max_iter=10, **scaled_options).objective
    expected = learn_briefly(max_iter=10, **options).objective
    assert actual / scale ** (1 if is_absolute else 2) == pytest.approx(expected, rel=0.01)


def test_user_penalty_learns_what_the_equal_builtin_penalty_does():
    photo = PHOTO[:32, :36]
    result = learn_briefly(photo, penalty=[LastAxisSparsity(0.1), ElasticNet(0.2)])
    builtin_penalty = [Joint(0.1), ElasticNet(0.2)]
    coded = result.encode(photo, penalty=builtin_penalty, channel_axis=-1, tol=0.01)
    assert result.objective == pytest.approx(coded.objective, rel=0.005)
    for method in "working-set", "apg":
        expected = learn_briefly(photo, penalty=builtin_penalty, method=method)
        assert result.objective == pytest.approx(expected.objective, rel=0.02)


@pytest.mark.parametrize(
    ("multichannel", "expected_shapes"), [(False, {(4, 20, 30, 3), (4, 9, 72, 3)}), (True, {(4, 20, 30), (4, 9, 72)})]
)
def test_user_penalty_gets_the_maps_of_each_array_and_resumes(multichannel, expected_shapes, tmp_path):
    images = [PHOTO[:20, :30], PHOTO[30:39]]
    options = {"multichannel": multichannel, "weights": [image > 0.2 for image in images]}
    penalty = LastAxisSparsity(0.05)
    expected = learn_briefly(images, penalty=penalty, max_iter=6, **options)
    assert penalty.shapes == expected_shapes
    options["checkpoint"] = tmp_path / "run.npz"
    for max_iter in 3, 6:
        result = learn_briefly(images, penalty=LastAxisSparsity(0.05), max_iter=max_iter, **options)
    assert_array_equal(result.bank.to_dense(), expected.bank.to_dense())
    with pytest.raises(ValueError, match=r"penalty was .*0\.05"):
        learn_briefly(images, penalty=LastAxisSparsity(0.06), **options)


def test_absolute_loss_recovers_atoms_under_impulses_that_defeat_the_squared_loss(rng):
    recording = reference.synthesize_recording(rng)
    recording += (rng.random(len(recording)) < 0.05) * rng.uniform(-4, 4, len(recording)).astype(np.float32)
    absolute, squared = (fs.learn(recording, 3, 28, lowpass=None, loss=loss) for loss in ("absolute", "squared"))
    assert absolute.converged
    assert reference.match_filters(reference.WAVELETS, absolute.bank).min() > 0.98
    assert reference.match_filters(reference.WAVELETS, squared.bank).min() < 0.95


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": Joint(1), "method": "online"}, 'Joint penalty does not work with method="online"'),
        ({"penalty": SmoothMaps(1), "method": "split"}, 'SmoothMaps penalty does not work with method="split"'),
        ({"penalty": Garrote(1), "method": "working-set"}, 'use method="apg"'),
        (
            {"penalty": Garrote(1), "loss": "absolute"},
            "no method of learn takes the garrote penalty together with loss",
        ),
        ({"penalty": LastAxisSparsity(1), "method": "online"}, 'LastAxisSparsity penalty .* use method="apg"'),
        ({"penalty": [LastAxisSparsity(1), Garrote(1)]}, "no method of learn takes"),
        ({"penalty": SmoothMaps([1, 2])}, "2 values, but the bank has 4"),
        ({"penalty": Joint(1), "images": [PHOTO, PHOTO[..., :2]]}, r"the images have \[2, 3\]"),
        ({"loss": "absolute", "method": "apg"}, 'loss="absolute" does not work with method="apg"'),
        ({"loss": "huber"}, "loss must be"),
    ],
)
def test_unsupported_pair_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        learn_briefly(**options)
