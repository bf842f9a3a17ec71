"""Penalties on the codes, one in each file. They are plain Python, which the back ends compile into their kernels."""

from fastsep.penalties.base import Penalty
from fastsep.penalties.elastic_net import ElasticNet
from fastsep.penalties.garrote import Garrote
from fastsep.penalties.joint import Joint
from fastsep.penalties.l1 import L1
from fastsep.penalties.smooth_maps import SmoothMaps

__all__ = ["L1", "ElasticNet", "Garrote", "Joint", "Penalty", "SmoothMaps"]
