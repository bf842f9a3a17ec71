import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import reference
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastsep as fs
from fastsep import ConvolutionalDictionaryLearning as Estimator

STACK = reference.load_photo(400, 300).reshape(8, 50, 5, 60).swapaxes(1, 2).reshape(40, 50, 60)
PATCHES = np.random.default_rng(0).permutation(
    reference.load_photo(400, 300).reshape(20, 20, 15, 20).swapaxes(1, 2).reshape(300, 20, 20)
)


def create_quick_estimator(**parameters):
    return Estimator(**{"n_filters": 3, "size": 3, "tol": 0, "max_iter": 2} | parameters)


@parametrize_with_checks([Estimator(3, 2, tol=0.01)])
def test_scikit_learn_checks_pass(estimator, check):
    check(estimator)


@pytest.mark.parametrize("lowpass", [5.0, None])
def test_estimator_equals_learn_and_encode(lowpass):
    model = Estimator(6, 5, 0.1, transform_lam=0.1, lowpass=lowpass, tol=0, max_iter=9).fit(STACK)
    model = pickle.loads(pickle.dumps(model))
    bank = fs.learn(STACK, 6, 5, 0.1, lowpass=lowpass, tol=0, max_iter=9).bank
    expected = fs.encode(STACK[:3], bank, 0.1, lowpass=lowpass, channel_axis=0)
    features = model.transform(STACK[:3])
    assert_array_equal(model.components_, bank.to_dense())
    assert_array_equal(features.toarray().reshape(3, -1, 50, 60)[:, :6], expected.codes.to_dense().swapaxes(0, 1))
    assert_allclose(model.inverse_transform(features), expected.reconstruct(), atol=1e-5)
    assert model.score(STACK[:3]) == pytest.approx(-expected.objective / 3)
    assert len(model.get_feature_names_out()) == features.shape[1]
    with pytest.raises(ValueError, match="those of fit had"):
        model.transform(STACK[:, :, :59])


def test_partial_fit_approaches_fit_and_continues_from_it():
    model = Estimator(8, 6, 0.1)
    for batch in np.split(np.random.default_rng(0).permutation(STACK), 4) * 20:
        model.partial_fit(batch)
    fitted = Estimator(8, 6, 0.1).fit(STACK)
    fit_score = fitted.score(STACK)
    assert model.n_iter_ == 80
    assert model.score(STACK) > 1.015 * fit_score
    assert fit_score != fitted.partial_fit(STACK[::3]).score(STACK) > 1.01 * fit_score


@pytest.mark.parametrize("history", ["fit", "short fit", "partial_fit"])
def test_small_batches_do_not_outweigh_the_history(history):
    model = Estimator(16, 6, tol=0, max_iter=15 if history == "short fit" else 50)
    if history == "partial_fit":
        for _ in range(20):
            model.partial_fit(PATCHES)
    else:
        model.fit(PATCHES)
    initial_objective = -model.score(PATCHES)
    for patch in PATCHES[:30]:
        model.partial_fit(patch[None])
    assert -model.score(PATCHES) < 1.003 * initial_objective


@pytest.mark.parametrize("method_name", ["fit", "partial_fit"])
def test_failed_call_leaves_the_estimator_unchanged(method_name):
    model = create_quick_estimator(lam=-1)
    fit_model = getattr(model, method_name)
    with pytest.raises(ValueError, match="lam"):
        fit_model(STACK)
    with pytest.raises(NotFittedError):
        model.transform(STACK)
    model.set_params(lam=None).partial_fit(STACK).set_params(boundary="reflect")
    expected = pickle.dumps(model)
    with pytest.raises(ValueError, match="boundary"):
        fit_model(PATCHES if method_name == "fit" else STACK)
    assert pickle.dumps(model) == expected


@pytest.mark.parametrize("method_name", ["fit", "partial_fit"])
def test_ambiguous_axes_are_refused_unless_image_shape_is_given(method_name, rng):
    recording = reference.synthesize_recording(rng)
    for samples, message in [
        (recording.reshape(10, 8, 250), "signals with channels"),
        (recording.reshape(4, 40, 125), "signals with channels"),
        (recording.reshape(10, 8, 250).swapaxes(1, 2), "signals with channels"),
        (STACK[:, :, :4], "looks like channels"),
        (np.dstack(STACK[:10]), "stacked along its last axis"),
    ]:
        with pytest.raises(ValueError, match=message):
            getattr(create_quick_estimator(size=16), method_name)(samples)
        model = create_quick_estimator(image_shape=samples.shape[1:])
        rows = samples.reshape(len(samples), -1)
        assert getattr(model, method_name)(rows).components_.shape == (3, 3, 3)
        assert model.inverse_transform(model.transform(rows)).shape == rows.shape


def test_n_jobs_follows_joblib():
    expected = create_quick_estimator().fit_transform(PATCHES).toarray()
    for n_jobs in -1, -os.cpu_count() - 5:
        assert_array_equal(create_quick_estimator(n_jobs=n_jobs).fit_transform(PATCHES).toarray(), expected)
    with pytest.raises(ValueError, match="n_jobs"):
        create_quick_estimator(n_jobs=0).fit(PATCHES)


@pytest.mark.parametrize(("interface", "expected"), [("spmatrix", sparse.csr_matrix), ("sparray", sparse.csr_array)])
def test_transform_follows_sparse_interface(interface, expected):
    with sklearn.config_context(sparse_interface=interface):
        assert type(create_quick_estimator().fit_transform(PATCHES)) is expected


def test_grid_search_over_a_pipeline_classifies_digits():
    images, labels = (array[:600] for array in load_digits(return_X_y=True))
    pipeline = make_pipeline(Estimator(4, 3, image_shape=(8, 8), tol=0.01), RidgeClassifier())
    search = GridSearchCV(pipeline, {"convolutionaldictionarylearning__lam": [3.0, 8.0]}, cv=2).fit(images, labels)
    assert search.best_score_ > 0.8
    model = search.best_estimator_[0]
    assert reference.compute_psnr(model.inverse_transform(model.transform(images)), images, 16) > 12.5


def test_package_imports_without_its_extras():
    script = (
        "import sys; sys.modules.update(sklearn=None, dask=None, mpi4py=None); from fastsep import *; learn, denoise"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
