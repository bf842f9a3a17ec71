"""Chooses the working set for signals."""

from fastsep.backends.cpu.operator import CpuOperator
from fastsep.backends.cpu.working_set.signals.fourier_scan import FourierScanWorkingSet, is_fourier_scan_faster
from fastsep.backends.cpu.working_set.signals.subspace import SubspaceWorkingSet, factor_weights, has_many_channels
from fastsep.backends.cpu.working_set.state import CpuWorkingSet
from fastsep.backends.protocol import WeightedImages, WorkingSet
from fastsep.penalties.regularizer import Regularizer


def create_signal_working_set(
    operator: CpuOperator, data: WeightedImages, boundary: str, regularizer: Regularizer
) -> WorkingSet:
    """For a `regularizer` that couples no codes."""

    def create_tiled_working_set(operator: CpuOperator, data: WeightedImages) -> CpuWorkingSet:
        working_set_type = FourierScanWorkingSet if is_fourier_scan_faster(operator, data) else CpuWorkingSet
        return working_set_type(operator, data, boundary, regularizer)

    if has_many_channels(operator) and (weights := factor_weights(data)):
        return SubspaceWorkingSet(operator, data.images, weights, boundary, create_tiled_working_set)
    return create_tiled_working_set(operator, data)
