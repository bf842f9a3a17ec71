"""What restoration asks of a prior.

Chunks are `Planes` of floats with one channel, or with three that are colours, and without outliers.
A prior does not modify them.
"""

from typing import Any, NamedTuple, Protocol

from fastsep._types import Array
from fastsep.restoration.chunks.statistics import PlaneStatistics
from fastsep.restoration.planes import Planes


class PriorInputs(NamedTuple):
    """What is known of the images of a chunk beyond its pixels, in the units of those."""

    statistics: PlaneStatistics | None  # of the whole planes; always given for inpainting
    sigma: float | None  # None for inpainting, and if the caller gave `lam`
    lam: float | None

    def select_images(self, index: slice | Array, channel_count: int) -> PriorInputs:
        """As `Planes.select_images`."""
        if self.statistics is None:
            return self
        fields = (field[index].reshape(-1, channel_count) for field in self.statistics)
        return self._replace(statistics=PlaneStatistics(*fields))

    def scale_inputs(self, scale: float) -> PriorInputs:
        """The inputs for pixels that are multiplied by `scale`."""
        statistics = self.statistics
        if statistics is not None:
            statistics = statistics._replace(mean=statistics.mean * scale, deviation=statistics.deviation * scale)
        return PriorInputs(statistics, self.sigma and self.sigma * scale, self.lam and self.lam * scale)


class BasePrior[Parameters](Protocol):
    @property
    def ndim(self) -> int:
        """The number of spatial axes."""

    @property
    def halo_width(self) -> int:
        """The distance beyond which a pixel changes the result by a small fraction of the noise level."""

    def estimate_parameters(self, inputs: PriorInputs) -> Parameters: ...


class InpaintingPrior[Parameters](BasePrior[Parameters], Protocol):
    def inpaint_chunk(self, planes: Planes, parameters: Parameters) -> Array:
        """A new array with estimates of the unknown pixels. The caller restores the known ones."""


class Prior[Parameters](BasePrior[Parameters], Protocol):
    @property
    def needs_statistics(self) -> bool:
        """Whether `estimate_parameters` needs `PlaneStatistics` besides a sigma."""

    def denoise_chunk(self, planes: Planes, parameters: Parameters) -> Array:
        """A new array with estimates of the known pixels. The caller restores the unknown ones."""


def predict_white_noise(prior: Prior[Any], values: Array, sigma: Any) -> Array:
    """What a prior that needs no statistics removes from complete planes, whose noise has the number `sigma`."""
    return values - prior.denoise_chunk(Planes(values), prior.estimate_parameters(PriorInputs(None, sigma, None)))
