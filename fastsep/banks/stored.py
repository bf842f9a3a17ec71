"""Immutable objects that are saved as `.npz` files and pickled by the same arrays."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from fastsep import _checks
from fastsep._arrays import is_gpu_array
from fastsep._types import Array, PathLike
from fastsep.io.archives import write_archive

SHIPPED_DIRECTORY = Path(__file__).parents[1] / "shipped"


def select_by_prefix(arrays: Mapping[str, Array], prefix: str) -> dict[str, Array]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _holds_complex_numbers(value: Any) -> bool:
    try:
        return not is_gpu_array(value) and np.iscomplexobj(value)
    except ValueError:  # a ragged list, which the check of real arrays reports
        return False


def freeze_array(value: ArrayLike, name: str, *, allow_complex: bool = False) -> Array:
    """A checked, read-only copy in the working precision."""
    if allow_complex and _holds_complex_numbers(value):
        value = np.asanyarray(value)
        real_part = freeze_array(value.real, name)
        array = np.array(real_part + 1j * freeze_array(value.imag, name), order="C")
    else:
        array = _checks.check_finite(_checks.as_real_array(value, name), name)
        array = np.array(array, _checks.get_working_dtype(array), order="C")
    array.flags.writeable = False
    return array


class Stored(ABC):
    """An object that its `kind` and a few named arrays describe."""

    kind: ClassVar[str]

    @abstractmethod
    def to_arrays(self) -> dict[str, Any]:
        """The arrays of the file format.

        :meta private:
        """

    @classmethod
    @abstractmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        """The inverse of `to_arrays`, which validates them.

        :meta private:
        """

    @classmethod
    def _from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        """Pickles name this method, so it is part of their format."""
        return cls.from_arrays(arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._from_arrays, (self.to_arrays(),)

    def _set_attributes(self, **attributes: object) -> None:
        self.__dict__.update(attributes)

    def __setattr__(self, name: str, *value: object) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} is immutable; make a new one")

    __delattr__ = __setattr__

    def save(self, path: PathLike) -> None:
        """Write an `.npz` file, at exactly this path, that `fastsep.load` reads.

        A file that is already there is replaced only once the new one is complete.
        """
        write_archive(path, self.kind, self.to_arrays())
