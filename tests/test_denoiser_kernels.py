"""The kernels of the unrolled denoiser against their formulas, and its training."""

import math

import numpy as np
import pytest
import reference
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from reference import compute_psnr
from restoration_data import COLOR_IMAGE, GREY_IMAGE, add_noise
from scipy import ndimage

import fastsep as fs
from fastsep.backends.cpu.denoiser.backpropagation import CROP_SIZE
from fastsep.backends.cpu.denoiser.patch_groups import compute_unexplained_part
from fastsep.backends.cpu.denoiser.unrolled import run_stages
from fastsep.backends.cpu.denoiser.wiener import apply_wiener_step
from fastsep.restoration.stages import Refinement, Stage
from fastsep.restoration.training.gradients import Batch, backpropagate_loss
from fastsep.restoration.training.initialization import create_initial_stage
from fastsep.restoration.training.train import create_initial_refinement


def create_random_stage(rng, dtype, frequency_count=4):
    stage = create_initial_stage(frequency_count)
    return Stage(*(np.array(field + rng.normal(0, 0.05, field.shape), dtype) for field in stage))


def run_reference_stage(stage, highpass, estimate, context):
    """The formulas of the docstrings, with zeros outside the image and without the blur of the context."""
    mix, context_matrix, unmix, energy_matrix = stage.table[:, :64].reshape(-1, 4, 4, 4).swapaxes(0, 1)
    bias = stage.table[:, 64:, None, None]
    responses = reference.analyze(fs.SeparableBank(*stage.analysis).to_dense(), estimate, "constant")
    coefficients = np.einsum("gjk,gjyx->gkyx", mix, responses.reshape(-1, 4, *highpass.shape))
    thresholds = bias + np.einsum("gjk,jyx->gkyx", context_matrix, context)
    noise = coefficients / (1 + coefficients**2 + thresholds**2)
    noise_maps = np.einsum("gjk,gjyx->gkyx", unmix, noise).reshape(-1, *highpass.shape)
    noise_image = reference.synthesize(fs.SeparableBank(*stage.synthesis).to_dense(), noise_maps, "constant")
    energy = np.einsum("gjk,gjyx->kyx", energy_matrix, coefficients * noise)
    return estimate - noise_image + stage.data_weight * (highpass - estimate), context + energy


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (17, 19), (67, 33), (3, 700)])
def test_fused_stages_equal_their_formulas(shape, rng):
    stages = [create_random_stage(rng, np.float32) for _ in range(2)]
    inputs = rng.standard_normal((5, 1, *shape), np.float32)
    highpass = inputs[0, 0]
    estimate = highpass
    context = inputs[1:, 0]
    for stage in stages:
        input_context = context
        blurred = ndimage.gaussian_filter(context, 2, radius=4, axes=(1, 2))
        padded = np.pad([highpass, estimate, *blurred], ((0, 0), (8, 8), (8, 8)), "symmetric")
        outputs = run_reference_stage(stage, padded[0], padded[1], padded[2:])
        estimate, context = (output[..., 8:-8, 8:-8] for output in outputs)
    actual = run_stages([stage.pack_parameters() for stage in stages], inputs[0], inputs[1:])
    assert_allclose(actual.estimate[0], estimate, atol=2e-4)
    assert_allclose(actual.context[:, 0], input_context, atol=1e-4)


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 32, 64), (3, 33, 95)])
def test_wiener_step_equals_its_formula(shape, rng):
    noisy, estimate = rng.standard_normal((2, *shape), np.float32)
    padded = np.pad([estimate, noisy - estimate], ((0, 0), (0, 0), (32, 64), (32, 64)), "symmetric")
    sine = np.sin(np.pi * (np.arange(64) + 0.5) / 64)
    window = np.outer(sine, sine)
    half_bin_shift = np.exp(-1j * np.pi * np.indices((64, 64)).sum(axis=0) / 64)
    expected = np.zeros(padded.shape[1:])
    for top in range(0, shape[1] + 32, 32):
        for left in range(0, shape[2] + 32, 32):
            block = np.s_[..., top : top + 64, left : left + 64]
            estimate_spectrum, residual_spectrum = np.fft.fft2(padded[block] * window * half_bin_shift)
            power = np.abs(estimate_spectrum) ** 2 / np.sum(window**2)
            correction = 0.17 * residual_spectrum * power / (power + 0.5) - 0.04 * estimate_spectrum / (power + 0.1)
            expected[block] += (np.fft.ifft2(correction) / half_bin_shift).real * window
    assert_allclose(apply_wiener_step(noisy, estimate) - estimate, expected[:, 32:-64, 32:-64], atol=1e-5)


def compute_reference_unexplained_part(pilot, signal):
    """The formula of the docstring, for one `(channels, H, W)` image."""
    _, height, width = pilot.shape
    pilot_patches, signal_patches = (
        sliding_window_view(image.astype(float), (8, 8), (1, 2)) for image in (pilot, signal)
    )
    checkerboard = np.indices((8, 8)).sum(axis=0) % 2 == 0
    rows, columns = np.indices(pilot_patches.shape[1:3]).reshape(2, -1)
    sums = np.zeros(pilot.shape)
    weight_sums = np.zeros((height, width))
    for grid_row in range(math.ceil(height * 3 / 16)):
        top = min(grid_row * 16 // 3, height - 8)
        for left in np.arange(-4 * (grid_row % 2), width, 8).clip(0, width - 8):
            in_window = (abs(rows - top + 0.5) < 16) & (abs(columns - left + 0.5) < 16)
            candidates = np.array([rows[in_window], columns[in_window]])
            differences = pilot_patches[0, *candidates] - pilot_patches[0, top, left]
            distances = np.square(differences[:, checkerboard]).sum(axis=1)
            weights = ((1 - distances / np.sort(np.append(distances, [1e12] * 32))[32]) / 0.03).clip(0, 1)
            members = candidates[:, weights > 0]
            weights = weights[weights > 0]
            roots = np.sqrt(weights)[:, None]
            groups = np.array([pilot_patches[:, *members], signal_patches[:, *members]]).reshape(
                2, -1, len(weights), 64
            )
            pilot_group, signal_group = roots * (groups - np.average(groups, 2, weights, keepdims=True))
            grams = pilot_group @ pilot_group.mT
            grams[1:] = grams.sum(axis=0)
            parts = 19.2 * roots * np.linalg.solve(grams + np.eye(len(weights)) * (19.2 + 1e-4 * grams), signal_group)
            for (row, column), weight, part in zip(members.T, weights, parts.swapaxes(0, 1), strict=True):
                sums[:, row : row + 8, column : column + 8] += part.reshape(-1, 8, 8)
                weight_sums[row : row + 8, column : column + 8] += weight
    return sums / weight_sums


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(1, 1, 8, 8), (2, 1, 9, 13), (1, 3, 17, 48), (1, 1, 19, 101), (1, 1, 99, 16)])
def test_unexplained_part_equals_its_formula(shape, rng):
    pilot, signal = rng.standard_normal((2, *shape), np.float32)
    expected = [compute_reference_unexplained_part(*images) for images in zip(pilot, signal, strict=True)]
    assert_allclose(compute_unexplained_part(pilot, signal), expected, atol=2e-4)


@pytest.mark.kernels
def test_unexplained_part_is_continuous_where_distances_tie(rng):
    pilot = rng.integers(0, 2, (1, 1, 40, 40)).astype(np.float32)
    signal, perturbation = rng.standard_normal((2, *pilot.shape), np.float32)
    perturbed = compute_unexplained_part(pilot + 1e-6 * perturbation, signal)
    assert_allclose(perturbed, compute_unexplained_part(pilot, signal), atol=1e-3)


@pytest.mark.kernels
@pytest.mark.parametrize("amplitude", [0, 2e4])
def test_unexplained_part_is_bounded_for_singular_groups(amplitude, rng):
    pilot = (amplitude * np.sin(np.indices((1, 1, 40, 40)).sum(axis=0) / 3)).astype(np.float32)
    pilot += (amplitude > 0) * rng.standard_normal(pilot.shape, np.float32)
    assert np.abs(compute_unexplained_part(pilot, pilot)).max() < 5


def compute_reference_loss(parameters, batch):
    """For a batch of one crop, with zeros outside it."""
    increments = np.tensordot(parameters.feature_weights, batch.features[0], 1)
    estimate = batch.state[0, 0] + increments[0]
    context = batch.state[0, 1:]
    for stage, increment in zip(parameters.stages, increments[1:], strict=True):
        context = ndimage.gaussian_filter(context, 2, radius=4, axes=(1, 2))
        estimate, context = run_reference_stage(stage, batch.noisy[0, 0], estimate, context)
        estimate += increment
    return np.log(np.sum(np.square((estimate - batch.clean) * batch.known)) / (CROP_SIZE - 6) ** 2 + 0.03)


def test_training_loss_and_gradients_equal_the_formula_and_its_finite_differences(rng):
    stages = tuple(create_random_stage(rng, np.float32, frequency_count=2) for _ in range(2))
    parameters = Refinement(stages, rng.standard_normal((3, 3), np.float32) / 4)
    batch = Batch(*(rng.standard_normal((1, count, CROP_SIZE, CROP_SIZE), np.float32) for count in (1, 1, 1, 5, 3)))
    batch.known[:] = np.pad(np.ones((CROP_SIZE - 32,) * 2), 16)  # beyond the reach of the crop's boundary
    loss, gradients = backpropagate_loss(parameters, batch)
    assert loss == pytest.approx(compute_reference_loss(parameters, batch), abs=1e-4)

    def compute_loss(index, perturbation):
        fields = [field.astype(float) for field in (*stages[0], *stages[1], parameters.feature_weights)]
        fields[index] = fields[index] + perturbation
        perturbed = Refinement((Stage(*fields[:4]), Stage(*fields[4:8])), fields[8])
        return compute_reference_loss(perturbed, Batch(*(field.astype(float) for field in batch)))

    for index, gradient in enumerate([*gradients.stages[0], *gradients.stages[1], gradients.feature_weights]):
        perturbation = 1e-6 * rng.standard_normal(np.shape(gradient))
        expected = (compute_loss(index, perturbation) - compute_loss(index, -perturbation)) / 2
        assert np.sum(gradient * perturbation) == pytest.approx(expected, rel=2e-3)


def test_trained_model_denoises_and_round_trips_through_a_file(tmp_path):
    model = fs.train_denoiser([COLOR_IMAGE], steps=5, channel_axis=-1)
    model.save(tmp_path / "model.npz")
    noisy = add_noise(COLOR_IMAGE, 0.1)
    result = fs.denoise(noisy, 0.1, model=model, channel_axis=-1)
    assert (len(model.grey), len(model.colour), len(model.refinements)) == (5, 2, 2)
    assert compute_psnr(result, COLOR_IMAGE) > compute_psnr(noisy, COLOR_IMAGE) + 1
    assert_array_equal(fs.denoise(noisy, 0.1, model=fs.load(tmp_path / "model.npz"), channel_axis=-1), result)


def test_fine_tuning_improves_the_initial_model_and_keeps_its_shapes():
    init = fs.Denoiser([create_initial_stage(frequency_count=2)])
    model = fs.train_denoiser([GREY_IMAGE[:64, :64]], steps=120, init=init)
    assert [stage.table.shape for stage in model.grey] == [init.grey[0].table.shape]
    noisy = add_noise(GREY_IMAGE, 0.1)
    initial_psnr, psnr = (compute_psnr(fs.denoise(noisy, 0.1, model=each), GREY_IMAGE) for each in (init, model))
    assert psnr > initial_psnr + 3
    with pytest.raises(TypeError, match="init must be a Denoiser"):
        fs.train_denoiser([GREY_IMAGE], init="model.npz")


@pytest.mark.parametrize(("last_step", "expected_counts"), [(1, (0, 0)), (4, (2, 0)), (5, (2, 0))])
def test_stopped_training_returns_the_phases_that_form_a_model(last_step, expected_counts):
    def stop_training(step):
        if step.n_iter == last_step:
            raise StopIteration

    model = fs.train_denoiser([COLOR_IMAGE[:40, :60]], steps=3, channel_axis=-1, callback=stop_training)
    assert (len(model.colour), len(model.refinements)) == expected_counts


def test_stages_of_mismatched_shapes_are_refused():
    stage = create_initial_stage()
    with pytest.raises(ValueError, match="shapes"):
        fs.Denoiser([stage], [stage._replace(table=stage.table[1:])])
    refinement = create_initial_refinement([stage])
    with pytest.raises(ValueError, match="1 refinements, not 0 or 2"):
        fs.Denoiser([stage], [stage], [refinement])
    with pytest.raises(ValueError, match="feature_weights"):
        fs.Denoiser([stage], [], [refinement._replace(feature_weights=np.zeros((3, 3)))])
