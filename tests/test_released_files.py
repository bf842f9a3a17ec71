"""Files and pickles that fastsep 0.3.0 wrote. Never regenerate `released/`: it stands for what users have stored."""

import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import fastsep as fs
from fastsep.cli.main import main

RELEASED = Path(__file__).with_name("released")
EXPECTED = dict(np.load(RELEASED / "expected.npz"))
IMAGE = (np.arange(20 * 24).reshape(20, 24) ** 2 % 17).astype(np.float32)
SAMPLES = np.stack([IMAGE, IMAGE[::-1], IMAGE[:, ::-1]])


@pytest.fixture
def unpickled():
    return pickle.loads((RELEASED / "objects.pickle").read_bytes())


@pytest.mark.parametrize("kind", ["separable", "dense", "mixed", "chain", "chains", "codes"])
def test_filters_and_codes_open_unchanged(kind, unpickled):
    for stored in fs.load(RELEASED / f"{kind}.npz"), unpickled[kind]:
        assert stored.kind == kind
        assert stored.to_dense().dtype == EXPECTED[kind].dtype
        assert_allclose(stored.to_dense(), EXPECTED[kind], atol=1e-12)


def test_a_denoiser_gives_the_same_pixels(unpickled):
    for model in fs.load(RELEASED / "denoiser.npz"), unpickled["denoiser"]:
        assert_allclose(fs.denoise(IMAGE, 2.0, model=model), EXPECTED["denoiser"], atol=1e-3)


def test_results_keep_their_values(unpickled):
    encoded = unpickled["encode_result"]
    assert_allclose(encoded.reconstruct(), EXPECTED["encode_result"], atol=1e-4)
    assert (encoded.lam, encoded.n_iter, encoded.codes.channel_axis) == (8.0, 6, (2,))
    assert encoded.history.objective[-1] == encoded.objective
    assert_array_equal(unpickled["learn_result"].bank.to_dense(), EXPECTED["learn_result"])
    assert_allclose(unpickled["approximate_result"].bank.to_dense(), EXPECTED["approximate_result"], atol=1e-6)
    assert_allclose(unpickled["chain_result"].chain.to_dense(), EXPECTED["chain_result"], atol=1e-12)
    assert unpickled["step"] == fs.Step(n_iter=1, objective=2.0, gap=0.5, seconds=0.25)


@pytest.mark.parametrize("name", ["encode_result", "learn_result", "approximate_result", "chain_result"])
def test_results_have_every_current_field(name, unpickled):
    result = unpickled[name]
    assert [field.name for field in dataclasses.fields(result) if not hasattr(result, field.name)] == []
    assert repr(result).startswith(type(result).__name__)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_estimators_transform_and_continue(unpickled):
    fitted = unpickled["fitted_estimator"]
    partial = unpickled["partially_fitted_estimator"]
    # The stored features depend on the solver's steps within the tolerance, so both are held to the optimum.
    features = fitted.transform(SAMPLES).toarray()
    optimum = fitted.set_params(transform_tol=1e-5).transform(SAMPLES).toarray()
    stored_error = np.linalg.norm(EXPECTED["fitted_estimator"] - optimum)
    assert np.linalg.norm(features - optimum) <= stored_error < 0.01 * np.linalg.norm(optimum)
    assert_array_equal(partial.components_, EXPECTED["partially_fitted_estimator"])
    assert_allclose(partial.partial_fit(SAMPLES).components_, EXPECTED["next_partial_fit"], atol=1e-2)


def run_decode(source, output_path):
    result = CliRunner().invoke(main, ["decode", str(source), "-o", str(output_path)])
    assert result.exit_code == 0, result.output


def test_an_encoded_png_decodes_with_its_alpha(tmp_path):
    run_decode(RELEASED / "encoded-png.npz", tmp_path / "decoded.png")
    with Image.open(tmp_path / "decoded.png") as decoded:
        assert_allclose(np.asarray(decoded, int), EXPECTED["encoded-png"], atol=1)


def test_an_encoded_tiff_decodes_with_its_axes_and_resolution(tmp_path):
    run_decode(RELEASED / "encoded-tif.npz", tmp_path / "decoded.tif")
    with tifffile.TiffFile(tmp_path / "decoded.tif") as decoded:
        assert_allclose(decoded.asarray().astype(int), EXPECTED["encoded-tif"], atol=1)
        assert (decoded.series[0].axes, decoded.pages[0].resolution) == ("ZYX", (2, 4))
