"""Type names shared by all layers."""

import os
from typing import Any

import numpy as np
import numpy.fft  # NumPy would import these three at their first use, outside any `LoadingGuard`
import numpy.ma
import numpy.random
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
PathLike = str | os.PathLike[str]
Seed = int | np.random.Generator | None
