"""A small network that divides each pixel of an image into 2x2, from the patch around it.

It predicts the error of `subdivide_pixels`. Its layers are rectified and have no bias, so it serves any unit.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from fastsep._types import Array
from fastsep.backends.cpu.runtime.parallel import map_parallel
from fastsep.banks.stored import SHIPPED_DIRECTORY

NETWORK_PATH = SHIPPED_DIRECTORY / "subdivision_network.npz"
PATCH_LENGTH = 7
_BATCH_PIXEL_COUNT = 2048


@cache
def _load_weights() -> list[Array]:
    with np.load(NETWORK_PATH) as archive:
        return list(archive.values())


def extract_patches(plane: Array) -> Array:
    """A view of shape `(rows, columns, PATCH_LENGTH, PATCH_LENGTH)`."""
    padded = np.pad(plane, PATCH_LENGTH // 2, "symmetric")
    return np.lib.stride_tricks.sliding_window_view(padded, (PATCH_LENGTH, PATCH_LENGTH))


def normalize_patches(patches: Array) -> Array:
    """Flattened patches less their centre, in float32."""
    return np.asarray(patches - patches[:, PATCH_LENGTH**2 // 2, None], np.float32)


def compute_activations(weights: Sequence[Array], patches: Array) -> list[Array]:
    """The input of each layer, and the output of the last."""
    activations = [patches]
    for matrix in weights[:-1]:
        activations.append(np.maximum(activations[-1] @ matrix, 0))
    return [*activations, activations[-1] @ weights[-1]]


def predict_subdivision_error(plane: Array) -> Array:
    """The `(2 * rows, 2 * columns)` correction: the mean for the plane and, negated, for its negative transpose."""
    row_count, column_count = plane.shape
    patches = extract_patches(plane)
    batch_rows = max(_BATCH_PIXEL_COUNT // column_count, 1)

    def predict_blocks(batch: Array) -> Array:
        outputs = compute_activations(_load_weights(), normalize_patches(batch.reshape(-1, PATCH_LENGTH**2)))[-1]
        return outputs.reshape(-1, column_count, 2, 2)

    def predict_batch(index: int) -> Array:
        batch = patches[index * batch_rows : (index + 1) * batch_rows]
        return (predict_blocks(batch) - predict_blocks(-batch.mT).mT) / 2

    blocks = np.concatenate(map_parallel(predict_batch, -(-row_count // batch_rows)))
    return blocks.transpose(0, 2, 1, 3).reshape(2 * row_count, 2 * column_count)
