"""Tiny jobs that between them use every kernel. Kernels take sizes at run time, so large jobs need no others."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from tqdm import tqdm

from fastsep.backends import get_backend
from fastsep.backends.common.compilation import get_cache_directory
from fastsep.backends.cpu.linalg.reductions import is_all_finite
from fastsep.backends.cpu.runtime.thread_pool import ThreadPool
from fastsep.backends.protocol import WeightedImages
from fastsep.banks.base import Bank
from fastsep.banks.chain import Chain, ChainBank
from fastsep.banks.dense import DenseBank
from fastsep.banks.separable import SeparableBank
from fastsep.chains.fit import fit_chain
from fastsep.chains.supports import dilated_supports
from fastsep.coding.encode import encode
from fastsep.learning.learn import learn
from fastsep.penalties.regularizer import Regularizer
from fastsep.restoration.denoise import denoise
from fastsep.restoration.inpaint import inpaint


def _create_jobs(dtype: str) -> Iterator[Callable[[], object]]:
    rng = np.random.default_rng(0)
    image = rng.standard_normal((40, 40)).astype(dtype)
    chain = Chain(dilated_supports(2, 3), np.ones((2, 9)))
    # Filters with short rows have kernels of their own.
    banks = [SeparableBank(*rng.standard_normal((2, 4, taps))) for taps in (2, 12)]

    def encode_and_reconstruct(bank: Bank, solver: str) -> object:
        return encode(image, bank, 1e-3, solver=solver, tol=0, max_iter=30).reconstruct()

    def correlate_in_groups(bank: Bank) -> None:
        maps = np.empty((len(bank), 1, *image.shape), dtype)
        bank.get_operator(image.dtype).correlate_images(image[None], "constant", maps, flip_filters=False)

    def shift_codes() -> None:
        operator = banks[0].get_operator(image.dtype)
        working_set = get_backend().create_working_set(operator, WeightedImages([image]), "wrap", Regularizer(1.0))
        working_set.shift_codes(np.ones(4, bool), np.zeros((4, 2), np.int64))

    for bank in *banks, ChainBank([chain]):
        yield partial(correlate_in_groups, bank)
        yield from (partial(encode_and_reconstruct, bank, solver) for solver in ("working-set", "fista", "admm"))
    yield from (partial(banks[0].convolve, image, stride=2, method=method) for method in ("direct", "fft"))
    yield partial(banks[0].synthesize, np.stack([image] * 4), method="fft")
    yield partial(DenseBank(np.ones((1, 3, 3))).convolve, image)
    yield partial(encode, image, banks[0], garrote=0.5, tol=0, max_iter=2)
    yield partial(encode, image, DenseBank(rng.standard_normal((8, 12, 12))), tol=0, max_iter=1)  # Winograd's scan
    large_image = np.tile(image, (4, 4))
    yield partial(DenseBank(np.ones((1, 64, 64))).convolve, large_image, method="fft")  # twiddle factors
    yield partial(encode, large_image, DenseBank(rng.standard_normal((8, 24, 24))), tol=0, max_iter=1)  # overlap-save
    yield partial(encode, image, banks[0], weights=image > -1)
    for method, kind, taps in (
        ("auto", "separable", 2),
        ("auto", "dense", 12),
        ("split", "separable", 4),
        ("split", "dense", 4),
    ):
        yield partial(learn, image, 2, taps, method=method, kind=kind, tol=0, max_iter=2)
    yield partial(learn, large_image.ravel(), 2, 16, tol=0, max_iter=2)  # the defaults of recordings
    yield shift_codes
    yield partial(denoise, image)
    yield ThreadPool
    yield partial(inpaint, image, image > 1)
    yield partial(fit_chain, image[:9, :9], taps=20, restarts=1, max_iter=6)
    yield partial(is_all_finite, image)


def run_warmup(dtypes: Sequence[str], progress: bool) -> str:
    """Fill the compile cache, and return its directory."""
    cache_directory = get_cache_directory()
    jobs = [job for dtype in dtypes for job in _create_jobs(dtype)]
    for job in tqdm(jobs, "compile", disable=not progress, leave=False):
        job()
    return cache_directory
