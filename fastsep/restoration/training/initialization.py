"""The stage from which training starts."""

import numpy as np

from fastsep.backends.cpu.convolution.microkernel import GROUP_SIZE
from fastsep.backends.cpu.denoiser import shrinkage
from fastsep.backends.cpu.denoiser.unrolled import TAP_COUNT
from fastsep.restoration.stages import Stage, create_gaussian


def create_initial_stage(frequency_count: int = 4) -> Stage:
    """Windowed cosines and sines, which the shrinkage's mixing matrix combines into oriented filters.

    Each pair of the `frequency_count` vertical and horizontal frequencies is a group of four filters.
    """
    frequencies = (np.arange(frequency_count) + 0.5) * np.pi / frequency_count
    phases = np.outer(frequencies, np.arange(TAP_COUNT) - TAP_COUNT // 2)
    sinusoids = create_gaussian(2.2, TAP_COUNT) * np.stack([np.cos(phases), np.sin(phases)], axis=1)
    sinusoids /= np.linalg.norm(sinusoids, axis=2, keepdims=True)
    group_count = frequency_count**2
    vertical, horizontal = np.divmod(np.arange(group_count), frequency_count)
    # A group is cosine-cosine, sine-sine, cosine-sine and sine-cosine.
    factors = np.stack([sinusoids[vertical][:, [0, 1, 0, 1]], sinusoids[horizontal][:, [0, 1, 1, 0]]])
    factors = factors.reshape(2, -1, TAP_COUNT)
    mixing = np.kron(np.eye(2), [[1, 1], [-1, 1]]) / np.sqrt(2)

    # Each filter adds its energy to, and reads its threshold from, the context map of its orientation.
    orientations = np.tile([2, 3, 3, 2], (group_count, 1))  # the two diagonals
    orientations[horizontal > 2 * vertical] = 0
    orientations[vertical > 2 * horizontal] = 1
    assignment = np.eye(GROUP_SIZE)[orientations]
    table = np.empty((group_count, shrinkage.PARAMETER_COUNT))
    table[:, shrinkage.MIX_OFFSET : shrinkage.CONTEXT_OFFSET] = 0.4 * mixing.ravel()
    table[:, shrinkage.CONTEXT_OFFSET : shrinkage.UNMIX_OFFSET] = assignment.swapaxes(1, 2).reshape(group_count, -1)
    table[:, shrinkage.UNMIX_OFFSET : shrinkage.ENERGY_OFFSET] = 0.192 / group_count * mixing.T.ravel()
    table[:, shrinkage.ENERGY_OFFSET : shrinkage.BIAS_OFFSET] = assignment.reshape(group_count, -1) / group_count
    table[:, shrinkage.BIAS_OFFSET :] = -0.1
    return Stage(*(np.array(field, np.float32) for field in (factors, table, factors, 0.05)))
