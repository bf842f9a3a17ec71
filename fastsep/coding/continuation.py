"""Continuation in lam: solving for a decreasing sequence of values, each from the codes of the last.

Atoms that enter at a high lam mostly stay. Those that are picked all at once for a low lam must be
exchanged later, which is slow.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Continuation:
    """A geometric sequence that stops at `final_lam`. It holds a number, or an array with one for each image."""

    unclipped_lam: Any  # the current term, which may have fallen below `final_lam`
    final_lam: float
    decay: float

    @property
    def lam(self) -> Any:
        return np.maximum(self.unclipped_lam, self.final_lam)

    @property
    def is_finished(self) -> bool:
        return bool(np.less_equal(self.unclipped_lam, self.final_lam).all())

    def decrease_lam(self) -> None:
        self.unclipped_lam = self.unclipped_lam * self.decay

    def skip_to_end(self) -> None:
        self.unclipped_lam = self.unclipped_lam * 0
