"""The bounds on caches, and the available memory under cgroup limits."""

import gc
import tracemalloc
import weakref
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import reference

import fastsep as fs
from fastsep import _memory
from fastsep.backends.common.byte_cache import ByteBoundedCache, cache_results, count_bytes
from fastsep.backends.common.workers import limit_workers
from fastsep.backends.cpu.transforms.fft import get_fft_plan

HOST_BYTES = 8_000_000_000
VERSION_1_MOUNT = "30 20 0:26 {root} {directory}/memory rw shared:9 - cgroup cgroup rw,memory"
VERSION_2_MOUNT = "31 20 0:27 {root} {directory}/unified rw - cgroup2 cgroup2 rw"


def test_count_bytes_counts_the_base_of_each_view_once():
    base = np.zeros(1000, np.uint8)
    value = (base[:10], SimpleNamespace(views=[base[10:20]], table={"other": np.zeros(3)}), 5, None)
    assert count_bytes(value) == 1024


def test_cache_evicts_the_least_recently_used_values():
    created_keys = []

    @cache_results(max_bytes=250)
    def create_array(key, byte_count):
        created_keys.append(key)
        return np.zeros(byte_count, np.uint8)

    for key in "abacab":
        create_array(key, 100)
    assert created_keys == list("abcb")
    created_keys.clear()
    for key, byte_count in ("oversized", 251), ("oversized", 251), ("a", 100), ("b", 100):
        create_array(key, byte_count)
    assert created_keys == ["oversized", "oversized"]


def test_cache_bounds_the_number_of_values_without_arrays():
    cache = ByteBoundedCache(max_bytes=100, max_entries=2)
    for key in range(3):
        cache.get_or_create(key, lambda: "old")
    assert [cache.get_or_create(key, lambda: "new") for key in (2, 1, 0)] == ["old", "old", "new"]


def test_a_large_fft_plan_is_reused_within_a_call_and_freed_after_it():
    dtype = np.dtype(np.float64)
    with limit_workers(None):
        small_plan = weakref.ref(get_fft_plan((64, 64), dtype))
        large_plan = weakref.ref(get_fft_plan((2000, 2000), dtype))
        with limit_workers(1):
            assert get_fft_plan((2000, 2000), dtype) is large_plan()
    assert large_plan() is None
    assert get_fft_plan((64, 64), dtype) is small_plan()


def test_fft_plans_of_many_shapes_retain_bounded_memory():
    get_fft_plan((8, 8), np.dtype(np.float64))  # imports pyFFTW
    tracemalloc.start()
    try:
        for row_count in range(1000, 1010):
            get_fft_plan((row_count, 1000), np.dtype(np.float64))
        gc.collect()
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 16_000_000 < retained_bytes < 21_000_000


@pytest.fixture
def create_cgroups(tmp_path, monkeypatch):
    """A function that mocks /proc/self and the files of the cgroup hierarchies."""

    def create_cgroup(membership, mount, files, root="/"):
        mounts = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mount.format(root=root, directory=tmp_path)
        for name, content in {"cgroup": membership, "mountinfo": mounts, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(_memory, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST_BYTES))
    return create_cgroup


def test_without_cgroups_the_host_memory_is_available(create_cgroups):
    assert _memory.get_available_memory() == HOST_BYTES


def test_the_limit_of_an_ancestor_applies_and_the_file_cache_is_available(create_cgroups):
    files = {
        "unified/job/step/memory.max": "max",
        "unified/job/step/memory.current": 100_000_000,
        "unified/job/memory.max": 900_000_000,
        "unified/job/memory.current": 700_000_000,
        "unified/job/memory.stat": "anon 400000000\ninactive_file 200000000\nactive_file 100000000",
    }
    create_cgroups("0::/job/step", VERSION_2_MOUNT, files)
    assert _memory.get_available_memory() == 500_000_000
    with pytest.raises(MemoryError, match=r"1\.3 GB.*0\.5 GB"):
        fs.Codes((36, 3000, 3000), [0], [0], np.ones(1, np.float32)).to_dense()


@pytest.mark.parametrize(("limit", "expected"), [(600_000_000, 550_000_000), (2**63 - 4096, HOST_BYTES)])
def test_a_version_1_limit_applies_in_a_container(create_cgroups, limit, expected):
    files = {
        "memory/memory.limit_in_bytes": limit,
        "memory/memory.usage_in_bytes": 100_000_000,
        "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50000000",
    }
    membership = "5:cpu,cpuacct:/other\n4:memory:/docker/container\n0::/"
    create_cgroups(membership, f"{VERSION_1_MOUNT}\n{VERSION_2_MOUNT}", files, root="/docker/container")
    assert _memory.get_available_memory() == expected


@pytest.mark.parametrize("boundary", ["constant", "wrap"])
@pytest.mark.parametrize(
    ("kind", "size", "shape"),
    [("separable", (5, 4), (20_000, 1)), ("dense", (4, 5), (1, 20_000)), ("separable", (3, 4, 2), (1, 20_000, 1))],
)
def test_a_single_column_or_row_is_coded_in_a_few_times_its_memory(kind, size, shape, boundary, rng):
    bank = reference.create_random_bank(kind, 3, size, rng, np.float32)
    image = rng.standard_normal(shape, np.float32)
    lam = 0.6 * np.abs(reference.analyze(bank.to_dense(), image, boundary)).max()
    options = {"boundary": boundary, "lowpass": None, "workers": 1}
    fs.encode(image, bank, lam, **options).reconstruct()  # loads the kernels
    tracemalloc.start()
    result = fs.encode(image, bank, lam, **options)
    reconstruction = result.reconstruct()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 10 * image.nbytes
    maps = result.codes.to_dense()
    objective, gap = reference.compute_certificate(bank.to_dense(), image, maps, lam, boundary)
    assert (result.objective, result.gap) == pytest.approx((objective, gap), rel=1e-4, abs=1e-4)
    assert result.codes.nnz > 0
    np.testing.assert_allclose(reconstruction, reference.synthesize(bank.to_dense(), maps, boundary), atol=1e-4)
