"""The `fastsep` command: its options, batches, output paths and error reports."""

import inspect
import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import reference
import tifffile
from click.testing import CliRunner
from numpy.testing import assert_array_equal
from PIL import Image
from skimage import io

import fastsep as fs
from fastsep.cli.main import main


def run_command(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def run_with_json(*arguments):
    return json.loads(run_command(*arguments, "--json").stdout)


def list_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    """Each test runs in a directory whose subdirectory `in` contains two images and one other file."""
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    Path("in/Thumbs.db").write_bytes(b"not an image")
    photo = (255 * reference.load_photo(60, 130)).astype(np.uint8)
    Image.fromarray(photo[:, :60]).save("in/a|b.png")
    Image.fromarray(photo[:, 60:120]).save("in/c.PNG")


def write_truncated_png(path):
    Path(path).write_bytes(Path("in/c.PNG").read_bytes()[:200])


# Help and defaults


@pytest.mark.parametrize("name", main.commands)
def test_every_command_has_an_example_and_a_json_option(name):
    help_text = run_command(name, "--help").output
    assert f"fastsep {name}" in help_text
    assert "--json" in help_text


def test_top_level_help_does_not_import_numpy():
    code = "import sys; from fastsep.cli.main import main; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_help_shows_the_default_of_the_api():
    expected = inspect.signature(fs.encode).parameters["tol"].default
    assert f"at which to stop. [default: {expected}]" in " ".join(run_command("encode", "--help").output.split())


@pytest.mark.parametrize(("options", "arguments"), [([], {}), (["--lowpass", 0], {"lowpass": None})])
def test_encode_gives_the_result_of_the_api(options, arguments):
    (result,) = run_with_json("encode", "in/c.PNG", "-o", "c.npz", *options)["results"]
    assert result["objective"] == fs.encode(io.imread("in/c.PNG"), fs.pretrained(), **arguments).objective


# Batches and output paths


def test_a_batch_reports_invalid_files_and_converts_the_others():
    write_truncated_png("in/b\n.png")
    result = run_command("denoise", "in", "missing.png", "-o", "new/out")
    assert result.exit_code == 1
    assert len(result.stdout.splitlines()) == len(result.stderr.splitlines()) == 2
    assert "b\\n.png is not an image" in result.stderr
    assert list_names("new/out") == ["a|b.png", "c.PNG"]
    assert_array_equal(io.imread("new/out/c.PNG"), fs.denoise(io.imread("in/c.PNG")))


def test_an_input_is_replaced_only_with_overwrite():
    original = Path("in/c.PNG").read_bytes()
    for output in "in", "in/c.PNG":
        assert "--overwrite" in run_command("denoise", "in/c.PNG", "-o", output, "--sigma", 30).stderr
    assert Path("in/c.PNG").read_bytes() == original
    assert run_command("denoise", "in/c.PNG", "-o", "in", "--sigma", 30, "--overwrite").exit_code == 0
    assert Path("in/c.PNG").read_bytes() != original


def test_two_inputs_never_share_an_output():
    assert "must be a directory" in run_command("denoise", "in", "-o", "single.png").stderr
    io.imsave("in/c.bmp", io.imread("in/a|b.png"))
    report = run_with_json("encode", "in", "-o", "codes", "--overwrite")
    assert len(report["results"]) == 2
    assert [Path(error["input"]) for error in report["errors"]] == [Path("in/c.bmp")]
    report = run_with_json("denoise", "in/c.bmp", "in/c.PNG", "-o", "in", "--format", "png", "--overwrite")
    assert [Path(error["input"]) for error in report["errors"]] == [Path("in/c.bmp")]


@pytest.mark.parametrize(("command", "suffix"), [("denoise", ".png"), ("encode", ".npz"), ("learn", ".npz")])
def test_an_unwritable_output_is_refused_before_the_work(command, suffix, monkeypatch):
    open_path = Path.open

    def deny_creation(path, mode="r", *args, **kwargs):  # permission bits would not stop root
        if "x" in mode:
            raise PermissionError(13, "Permission denied", str(path))
        return open_path(path, mode, *args, **kwargs)

    monkeypatch.setattr(fs, command, lambda *args, **kwargs: pytest.fail("the work was started"))
    monkeypatch.setattr(Path, "open", deny_creation)
    assert f"Permission denied: 'out{suffix}'" in run_command(command, "in/c.PNG", "-o", f"out{suffix}").stderr


BLOCKED_BATCH = """
import threading
from pathlib import Path
from fastsep.cli.batch import Conversion, run_batch
from fastsep.io.atomic_write import open_atomically
barrier = threading.Barrier(2, action=lambda: print("writing", flush=True))
def write_forever(input_path, output_path):
    with open_atomically(output_path):
        barrier.wait()
        while not threading.Event().wait(0.01):
            pass
run_batch(Conversion(write_forever, [".png"], [".png"], lambda path: path.name), [Path("in")], "out", False, 2, False)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_every_thread_of_a_batch_and_leaves_no_partial_file(signal_number):
    Path("in/d.png").touch()
    Path("in/e.png").touch()
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command = [sys.executable, "-c", BLOCKED_BATCH]
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=restore_sigint) as process:
        try:
            process.stdout.readline()
            assert len(list_names("out")) == 2
            process.send_signal(signal_number)
            assert process.wait(60) == -signal_number
        finally:
            process.kill()
    assert list_names("out") == []


def test_invalid_options_and_mixed_depths_are_reported():
    assert "separable-12" in run_with_json("denoise", "in", "-o", ".", "--bank", "unknown")["errors"][0]["error"]
    assert run_command("learn", "in", "-o", "in/c.PNG", "--overwrite").exit_code == 2
    np.save("in/uint16.npy", np.ones((20, 20), np.uint16))
    assert "depth" in run_command("learn", "in", "-o", "bank.npz").stderr


def test_mpi_tasks_without_a_common_communicator_are_refused():
    pytest.importorskip("mpi4py")
    command = [sys.executable, "-m", "fastsep", "learn", "--mpi", "in", "-o", "bank.npz"]
    process = subprocess.run(command, env=os.environ | {"SLURM_STEP_NUM_TASKS": "2"}, capture_output=True, text=True)
    assert process.returncode == 1
    assert "started 2 tasks" in process.stderr
    assert not Path("bank.npz").exists()


# Restoration


def test_three_pages_are_not_denoised_as_rgb(rng):
    stack = rng.integers(0, 60000, (3, 20, 30), np.uint16)
    tifffile.imwrite("a.tif", stack, photometric="minisblack")
    run_command("denoise", "a.tif", "-o", "b.tif", "--sigma", 9000)
    assert_array_equal(tifffile.imread("b.tif"), [fs.denoise(page, 9000) for page in stack])
    assert "cannot hold" in run_command("denoise", "a.tif", "-o", "b.png").stderr


def test_noise_is_estimated_in_a_jpeg(rng):
    clean = 255 * reference.load_photo(200, 200)
    Image.fromarray(rng.normal(clean, 10).clip(0, 255).astype(np.uint8)).save("a.jpg", quality=60)
    run_command("denoise", "a.jpg", "-o", "b.png")
    assert (
        reference.compute_psnr(io.imread("b.png"), clean, 255)
        > reference.compute_psnr(io.imread("a.jpg"), clean, 255) + 1.5
    )


@pytest.mark.parametrize(("name", "mode"), [("1.png", "1"), ("2.jpg", "L"), ("3.png", "RGBA"), ("masks/a.bmp", "RGB")])
def test_inpaint_reads_masks_in_any_mode_and_keeps_alpha(name, mode):
    image = np.dstack([io.imread("in/c.PNG")] * 4)
    Image.fromarray(image).save("a.png")
    mask = np.zeros((60, 60), bool)
    mask[20:23] = True
    Path("masks").mkdir()
    Image.fromarray(mask).convert(mode).save(name)
    run_command("inpaint", "a.png", "--mask", name.split("/")[0], "-o", "b.png")
    image[..., :3] = fs.inpaint(image[..., :3], mask, channel_axis=-1)
    assert_array_equal(io.imread("b.png"), image)


def test_inpaint_refuses_a_transparent_mask_and_defaults_to_nan_pixels():
    image = io.imread("in/c.PNG")
    Image.fromarray(np.dstack([image] * 4)).save("mask.png")
    assert "transparent" in run_command("inpaint", "in", "--mask", "mask.png", "-o", ".").stderr
    assert "--mask" in run_command("inpaint", "in", "-o", ".").stderr
    np.save("gaps.npy", np.where(np.arange(60) < 3, np.nan, image))
    assert run_with_json("inpaint", "gaps.npy", "-o", "filled.npy")["results"][0]["missing"] == 0.05
    assert np.isfinite(np.load("filled.npy")).all()


def test_train_denoiser_reads_a_directory_and_names_an_invalid_file():
    assert run_command("train-denoiser", "in", "-o", "model.npz", "--steps", 2).exit_code == 0
    assert isinstance(fs.load("model.npz"), fs.Denoiser)
    write_truncated_png("in/truncated.png")
    result = run_command("train-denoiser", "in", "-o", "other.npz")
    assert result.exit_code == 1
    assert "truncated.png is not an image" in result.output


# Banks and codes


@pytest.mark.parametrize(
    ("name", "shape", "size"),
    [
        ("a.png", (40, 50), "5"),
        ("a.png", (40, 50, 4), "5x6"),
        ("a.tif", (6, 20, 25), "5"),
        ("a.tif", (6, 20, 25), "3x4x4"),
        ("a.npy", (900,), "9"),
    ],
)
def test_a_learned_bank_encodes_and_decodes_its_image(name, shape, size):
    image = (255 * reference.load_photo(400, 50)).astype(np.uint8).ravel()[: np.prod(shape)].reshape(shape)
    (np.save if name == "a.npy" else io.imsave)(name, image)
    assert run_with_json("learn", name, "--filters", 6, "--size", size, "-o", "bank.npz")["results"][0]["converged"]
    (encoded,) = run_with_json("encode", name, "--bank", "bank.npz", "--lam", 3, "--tol", 0.2, "-o", "a.npz")["results"]
    assert run_with_json("show", "a.npz", "-o", "a.svg")["results"][0]["nnz"] == encoded["nnz"] == fs.load("a.npz").nnz
    assert "n_filters 6" in run_command("show", "bank.npz", "-o", "bank.pdf").output
    run_command("decode", "a.npz", "-o", "out")
    decoded = (np.load if name == "a.npy" else io.imread)(f"out/{name}")
    assert (decoded.shape, decoded.dtype) == (shape, np.uint8)
    assert reference.compute_psnr(decoded, image, 255) > 36
    assert run_command("denoise", name, "--bank", "bank.npz", "-o", "clean").exit_code == 0
    assert "another bank" in run_command("decode", "a.npz", "--bank", "dense-8", "-o", "b.npy").stderr


def test_codes_saved_from_python_require_the_bank_option():
    result = fs.encode(reference.load_photo(30, 30), fs.pretrained(), lowpass=None, tol=0, max_iter=3)
    result.codes.save("a.npz")
    assert "--bank" in run_command("decode", "a.npz", "-o", ".").stderr
    run_command("decode", "a.npz", "--bank", "separable-12", "-o", ".")
    assert_array_equal(tifffile.imread("a.tif"), result.reconstruct())
    assert "is not a bank" in run_command("encode", "a.tif", "--bank", "a.npz", "-o", ".").stderr


def test_approximate_writes_a_bank_of_the_requested_rank():
    assert run_with_json("approximate", "dense-8", "--rank", 20, "-o", "a.npz")["results"][0]["error"] < 0.5
    assert len(fs.load("a.npz").basis) == 20


def test_approximate_takes_either_a_rank_or_a_tolerance():
    assert run_with_json("approximate", "dense-8", "--tol", 0.3, "-o", "a.npz")["results"][0]["max_error"] <= 0.3
    assert "either --rank or --tol" in run_command("approximate", "dense-8", "-o", "b.npz").stderr


def test_optimize_converts_an_array_of_filters():
    filters = fs.pretrained("separable-12").to_dense()
    np.save("filters.npy", filters)
    assert "SeparableBank(36 filters" in run_command("optimize", "filters.npy", "--tol", 0, "-o", "a.npz").output
    np.testing.assert_allclose(fs.load("a.npz").to_dense(), filters, atol=1e-6)


def test_fit_chain_fits_selected_and_dilated_supports():
    kernel = np.exp(-(np.hypot(*np.mgrid[-6:7, -6:7]) ** 2) / 8)
    np.save("kernel.npy", kernel)
    for support_options in ["--taps", 40], ["--dilated", 3, 3]:
        run_command("fit-chain", "kernel.npy", *support_options, "-o", "chain.npz", "--overwrite")
        assert reference.compute_psnr(fs.load("chain.npz").convolve(np.pad([[1.0]], 6)), kernel) > 30
    assert "n_taps 27" in run_command("show", "chain.npz", "-o", "chain.png").output


# Experiments


def test_demo_writes_its_figure_and_does_not_overwrite_it():
    assert "PSNR" in run_command("demo", "-o", "demo.png").output
    assert io.imread("demo.png").std() > 10
    assert "--overwrite" in run_command("demo", "-o", "demo.png").output


def test_reproduce_resumes_only_with_the_same_images():
    command = ["reproduce", "in", "in", "-o", "out", "--quick"]
    assert run_command(*command).exit_code == 0
    tables = Path("out/tables.md").read_text()
    assert tables.count("## Table") == 7
    assert "a&#124;b" in tables
    assert len(list(Path("out").glob("figure-4.?.png"))) == 5
    Path("out/runs/learning nat-sep-6.json").unlink()
    assert run_command(*command).output.splitlines()[:-1] == ["learning nat-sep-6"]
    assert Path("out/tables.md").read_text() == tables
    Path("in/c.PNG").rename("in/d.png")
    assert "other images" in run_command(*command).output


CALLS_AFTER_WARMUP = """
import gc, numba, numpy as np, fastsep as fs
from fastsep.cli.main import main
def list_compiled_signatures():
    kernels = [item for item in gc.get_objects() if isinstance(item, numba.core.registry.CPUDispatcher)]
    return {(kernel.__name__, str(signature)) for kernel in kernels for signature in kernel.signatures}
main(["warmup", "--dtype", "float32"], standalone_mode=False)
warm_signatures = list_compiled_signatures()
image = np.random.default_rng(0).integers(0, 255, (300, 200, 3), np.uint8)
for method in "auto", "l1":
    fs.denoise(image, method=method, channel_axis=-1)
    fs.inpaint(image, image > 200, method=method, channel_axis=-1)
for method in "auto", "online", "apg", "split":
    bank = fs.learn(image, 5, 7, method=method, tol=0, max_iter=5, channel_axis=-1).bank
fs.encode(image, fs.approximate(bank, 3).bank, boundary="wrap", positive=True, l1_weights=2, channel_axis=-1)
fs.learn(image.ravel(), 3, 40, tol=0, max_iter=3)
print(list_compiled_signatures() - warm_signatures)
"""


def test_no_kernel_is_compiled_after_warmup():
    assert subprocess.check_output([sys.executable, "-c", CALLS_AFTER_WARMUP], text=True).splitlines()[-1] == "set()"


@pytest.mark.parametrize("shape", [(64, 64), (64, 64, 3)])
def test_decode_keeps_the_flux_of_low_counts(shape, rng):
    counts = rng.poisson(0.27, shape).astype(np.uint8)
    np.save("counts.npy", counts)
    run_command("encode", "counts.npy", "-o", "counts.npz")
    run_command("decode", "counts.npz", "-o", "decoded.npy")
    assert np.load("decoded.npy").mean(axis=(0, 1)) == pytest.approx(counts.mean(axis=(0, 1)), rel=0.05)
