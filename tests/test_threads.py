"""The thread pool, concurrent callers, and the limit on BLAS threads."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import joblib
import numba
import numpy as np
import pytest
import reference
from threadpoolctl import threadpool_info, threadpool_limits

import fastsep as fs
from fastsep.backends.common.workers import get_worker_count, limit_workers
from fastsep.backends.cpu.runtime.atomics import add_atomically, load_atomically, yield_core
from fastsep.backends.cpu.runtime.parallel import ScratchSize, map_parallel, run_kernel
from fastsep.backends.cpu.runtime.task_queue import claim_tasks

requires_posix = pytest.mark.skipif(os.name != "posix", reason="requires fork and signals")
JOBS = [(solver, scale) for solver in ("working-set", "admm") for scale in (1, 2, 3, 4)]
TIMEOUT = 60


def compute_objective(job):
    solver, scale = job
    image = reference.load_photo(200, 200) * scale
    return fs.encode(image, fs.pretrained(), 0.2, solver=solver, tol=0, max_iter=4).objective


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def get_pool_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("fastsep")]


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def serial_objectives():
    return [compute_objective(job) for job in JOBS]


def test_concurrent_python_threads_get_the_serial_results(serial_objectives):
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(compute_objective, JOBS)) == serial_objectives


@requires_posix
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_forked_processes_get_the_serial_results(serial_objectives):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(compute_objective, JOBS).get(TIMEOUT) == serial_objectives


def test_joblib_workers_get_the_serial_results(serial_objectives):
    assert joblib.Parallel(2)(joblib.delayed(compute_objective)(job) for job in JOBS) == serial_objectives


@requires_posix
def test_the_next_call_works_after_an_interrupt(serial_objectives):
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        fs.encode(reference.load_photo(400, 300), fs.pretrained(), tol=0, max_iter=10**6)
    assert compute_objective(JOBS[0]) == serial_objectives[0]


def test_the_result_does_not_depend_on_workers(rng):
    volume = rng.standard_normal((70, 60, 100), np.float32)
    bank = reference.create_random_bank("separable", 4, (5, 5, 5), rng)
    results = [fs.encode(volume, bank, 2.0, boundary="wrap", tol=0, max_iter=3, workers=count) for count in (1, 3, 8)]
    assert len({result.objective for result in results}) == 1


@numba.njit(nogil=True)
def record_thread_indices(queue, float_scratch, int_scratch, arrival_count, thread_indices):
    """Each task waits at a barrier, so each thread runs one. A task records -1 if its scratch space was shared."""
    for task_index in claim_tasks(queue):
        float_scratch[0] = queue[0]
        int_scratch[0] = task_index
        add_atomically(arrival_count, 0, 1)
        for _ in range(10**6):
            if load_atomically(arrival_count, 0) < len(thread_indices):
                yield_core()
        thread_indices[task_index] = float_scratch[0] if int_scratch[0] == task_index else -1


@pytest.mark.kernels
@pytest.mark.parametrize("workers", [5, 2])
def test_each_thread_has_its_own_index_and_scratch_space(workers):
    def collect_thread_indices():
        indices = np.zeros(workers)
        scratch_size = ScratchSize(indices.dtype, 1, 1)
        run_kernel(record_thread_indices, workers, 1e8, scratch_size, np.zeros(1, np.int64), indices)
        return sorted(indices)

    with limit_workers(workers):
        collect_thread_indices()  # the workers stop polling while it compiles
        for prepare_pool in lambda: None, lambda: time.sleep(0.1), lambda: map_parallel(bool, 20):
            prepare_pool()
            assert any(collect_thread_indices() == list(range(workers)) for _ in range(5))


def test_different_worker_counts_share_one_pool():
    initial_count = len(get_pool_threads())
    for workers in range(2, 13):
        fs.pretrained().convolve(np.eye(512, dtype=np.float32), workers=workers)
    assert len(get_pool_threads()) == max(initial_count, 11)


def test_idle_workers_stop_polling():
    def is_any_worker_polling():
        frames = [frame for frame in sys._current_frames().values() if frame.f_code.co_name == "_run_worker"]
        return bool(frames)

    fs.pretrained().convolve(np.eye(512, dtype=np.float32), workers=2)
    assert get_pool_threads()
    wait_until(lambda: not is_any_worker_polling())


def test_calls_work_while_the_interpreter_exits():
    code = """if True:
        import atexit, numpy as np, fastsep as fs

        def get_result_shapes():
            denoised = fs.denoise(np.eye(99)[None].repeat(60, 0), 0.1, channel_axis=0, workers=2)
            return denoised.shape, fs.pretrained().convolve(np.eye(300), workers=2).shape

        get_result_shapes()
        atexit.register(lambda: print(*get_result_shapes()))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "(60, 99, 99) (36, 300, 300)"


def test_an_interrupt_cancels_the_running_calls_of_map_parallel():
    bank = fs.pretrained()
    worker_started = threading.Event()
    calling_thread = threading.current_thread()
    completed_indices = []

    def convolve_until_cancelled(index):
        if threading.current_thread() is calling_thread:
            assert worker_started.wait(TIMEOUT)
            raise KeyboardInterrupt
        worker_started.set()
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline:
            bank.convolve(np.eye(32, dtype=np.float32))
        completed_indices.append(index)

    with limit_workers(2), pytest.raises(KeyboardInterrupt):
        map_parallel(convolve_until_cancelled, 4)
    assert not completed_indices
    with limit_workers(2):
        assert map_parallel(lambda index: bank.convolve(np.eye(32, dtype=np.float32)).ndim, 8) == [3] * 8


def test_map_parallel_raises_the_error_of_a_worker_thread():
    calling_thread = threading.current_thread()
    worker_started = threading.Event()

    def fail_in_worker(index):
        if threading.current_thread() is not calling_thread:
            worker_started.set()
            raise ValueError("in a worker")
        assert worker_started.wait(TIMEOUT)

    with limit_workers(2), pytest.raises(ValueError, match="in a worker"):
        map_parallel(fail_in_worker, 4)


def test_negative_workers_count_from_the_usable_cores():
    core_count = joblib.cpu_count()
    with limit_workers(-1):
        assert get_worker_count() == core_count
    with limit_workers(-core_count), limit_workers(None):
        assert get_worker_count() == 1
    for workers in 0, -core_count - 1:
        with pytest.raises(ValueError, match="workers must be positive"), limit_workers(workers):
            pass


@pytest.mark.parametrize("workers", [None, 1, 2])
def test_blas_has_one_thread_during_a_call_and_is_restored_after_an_error(workers):
    def check_blas_and_fail(step):
        assert get_blas_thread_counts() == {1}
        raise ZeroDivisionError

    with threadpool_limits(3, "blas"):
        with pytest.raises(ZeroDivisionError):
            fs.encode(reference.load_photo(), fs.pretrained(), workers=workers, callback=check_blas_and_fail)
        assert get_blas_thread_counts() == {3}


def test_blas_stays_limited_until_the_last_of_overlapping_calls_ends():
    original_counts = get_blas_thread_counts()
    second_started = threading.Event()
    first_ended = threading.Event()

    def run_second_call():
        with limit_workers(1):
            second_started.set()
            assert first_ended.wait(TIMEOUT)
            return get_blas_thread_counts()

    with ThreadPoolExecutor(1) as executor:
        with limit_workers(1):
            second_call = executor.submit(run_second_call)
            assert second_started.wait(TIMEOUT)
        first_ended.set()
        assert second_call.result() == {1}
    assert get_blas_thread_counts() == original_counts


@requires_posix
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_a_forked_child_does_not_inherit_the_blas_limit_of_another_thread():
    def fork_and_get_blas_thread_counts():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply_async(get_blas_thread_counts).get(TIMEOUT)

    original_counts = get_blas_thread_counts()
    with limit_workers(1), ThreadPoolExecutor(1) as executor:
        assert executor.submit(fork_and_get_blas_thread_counts).result() == original_counts
