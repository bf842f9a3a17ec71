"""Real jobs of one, two and four ranks, over which the same images are distributed in different ways."""

import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import fastsep as fs

MPIEXEC = Path(sys.executable).with_name("mpiexec")
METHODS = [(method, kind) for method in ("working-set", "online", "apg", "split") for kind in ("separable", "dense")]
MULTICHANNEL_CASES = [f"multichannel {method}" for method in ("working-set", "online", "split")]


def run_mpi(rank_count, *arguments):
    command = [str(part) for part in (MPIEXEC, "-n", rank_count, sys.executable, *arguments)]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def job_results(tmp_path_factory):
    """For each rank count, the results of each rank."""
    results = {}
    for rank_count in 1, 2, 4:
        output_directory = tmp_path_factory.mktemp("mpi")
        process = run_mpi(rank_count, "-m", "mpi4py", Path(__file__).with_name("mpi_job.py"), output_directory)
        assert process.returncode == 0, process.stderr
        paths = [output_directory / f"{rank}.pickle" for rank in range(rank_count)]
        results[rank_count] = [pickle.loads(path.read_bytes()) for path in paths]
    return results


@pytest.mark.parametrize(
    "case",
    [
        *METHODS,
        *MULTICHANNEL_CASES,
        "joint",
        "user penalty",
        "absolute",
        "reseeded",
        "weighted",
        "defective",
        "streamed",
    ],
    ids=str,
)
def test_any_rank_count_gives_the_same_bank(job_results, case):
    expected = job_results[1][0][case]
    for rank_results in job_results[2] + job_results[4]:
        actual = rank_results[case]
        assert_allclose(actual.bank.to_dense(), expected.bank.to_dense(), atol=3e-4)
        assert (actual.objective, actual.lam) == pytest.approx((expected.objective, expected.lam), rel=1e-4, abs=0)


@pytest.mark.parametrize("rank_count", [1, 2, 4])
def test_all_ranks_resume_stop_and_seed_together(job_results, rank_count):
    root_results = job_results[rank_count][0]
    for rank_results in job_results[rank_count]:
        assert_array_equal(rank_results["resumed"].bank.to_dense(), rank_results[METHODS[0]].bank.to_dense())
        assert_array_equal(rank_results["new seed"].bank.to_dense(), root_results["new seed"].bank.to_dense())
        assert rank_results["stopped"].n_iter == 3
        assert rank_results["worker_count"] == max(joblib.cpu_count() // rank_count, 1)


@pytest.mark.parametrize("rank_count", [2, 4])
def test_error_or_interrupt_on_one_rank_is_raised_on_all(job_results, rank_count):
    for rank_results in job_results[rank_count]:
        assert isinstance(rank_results["interrupt"], KeyboardInterrupt)
        for message, error in rank_results["errors"].items():
            assert message in str(error)
    assert f"rank {rank_count - 1} failed" in str(job_results[rank_count][0]["errors"]["infinity"])


def test_command_distributes_a_directory_over_the_ranks(tmp_path):
    for index in range(3):
        np.save(tmp_path / f"{index}.npy", reference.load_photo(200, 70)[60 * index :][:60])
    command = ["-m", "fastsep", "learn", "--mpi", tmp_path, "--filters", 4, "--size", 5, "-o", tmp_path / "bank.npz"]
    process = run_mpi(4, *command)
    assert process.returncode == 0, process.stderr
    assert len(process.stdout.splitlines()) == 1
    assert_allclose(fs.load(tmp_path / "bank.npz").to_dense(), fs.learn(tmp_path, 4, 5).bank.to_dense(), atol=3e-4)
    assert "--overwrite" in run_mpi(2, *command).stderr
    (tmp_path / "1.npy").write_text("damaged")
    process = run_mpi(2, *command, "--overwrite")
    assert process.returncode
    assert process.stderr.count("1.npy") == 1
