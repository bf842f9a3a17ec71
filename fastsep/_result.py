"""The short `repr` of the results."""

from dataclasses import dataclass, fields


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    def __repr__(self) -> str:
        shown = ((field.name, getattr(self, field.name)) for field in fields(self) if field.repr)
        parts = (f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value!r}" for name, value in shown)
        return f"{type(self).__name__}({', '.join(parts)})"
