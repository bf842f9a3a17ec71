"""The Tikhonov low-pass filter, which the DCT diagonalises."""

import numpy as np

from fastsep._types import Array
from fastsep.backends.cuda.runtime import Runtime, upload_array


def smooth_tikhonov(runtime: Runtime, stack: Array, weight: float) -> Array:
    """Minimise |low - image|^2 + weight |grad low|^2 with reflecting edges."""
    axes = tuple(range(1, stack.ndim))
    eigenvalues = (4 * weight * np.sin(np.pi / 2 * np.arange(length) / length) ** 2 for length in stack.shape[1:])
    max_value = np.finfo(stack.dtype).max / stack.ndim
    terms = (upload_array(runtime, np.minimum(term, max_value), stack.dtype) for term in np.ix_(*eigenvalues))
    spectrum = runtime.fft.dctn(stack, axes=axes)
    spectrum /= sum(terms, 1)
    return runtime.fft.idctn(spectrum, axes=axes)
