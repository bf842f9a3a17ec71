"""Reads the arguments of `encode` that choose a formulation, and refuses the pairs that cannot work."""

from collections.abc import Sequence
from typing import Any

from fastsep import _checks
from fastsep._loading import LoadingGuard
from fastsep.coding.constraints import L1Constraint, ResidualConstraint
from fastsep.coding.formulations.base import Formulation
from fastsep.coding.formulations.constrained import ConstrainedFormulation
from fastsep.coding.solvers.selection import select_solver
from fastsep.penalties.additive import Capability
from fastsep.penalties.penalty_sum import PenaltySum

LOSSES = ("squared", "absolute")
_SPLITTING_CAPABILITIES = Capability.RIDGE, Capability.SMOOTHNESS, Capability.GROUP_NORM


def _refuse_pairs(name: str, other_names: Sequence[str]) -> None:
    if other_names:
        raise ValueError(f"{name} does not work with {other_names[0]}")


def select_formulation(
    penalty: PenaltySum,
    solver: str,
    tol: float,
    max_iter: int,
    solver_options: dict[str, Any],
    *,
    lam: float | None,
    loss: str,
    max_residual: float | None,
    max_l1: float | None,
    operator: Any,
    shape: int | Sequence[int] | None,
) -> Formulation:
    _checks.check_choice(loss, "loss", LOSSES)
    if (operator is None) != (shape is None):
        raise ValueError("operator and shape, which is that of the image to reconstruct, must be passed together")
    is_chosen = {
        "max_residual": max_residual is not None,
        "max_l1": max_l1 is not None,
        'loss="absolute"': loss == "absolute",
        "operator": operator is not None,
    }
    names = [name for name in is_chosen if is_chosen[name]]
    if not names:
        return Formulation(select_solver(solver, penalty, tol, **solver_options), tol, max_iter)

    name = names[0]
    _refuse_pairs(name, names[1:])
    _refuse_pairs(name, [] if solver in ("auto", "working-set") else [f'solver="{solver}"'])
    _refuse_pairs(name, [option for option, value in solver_options.items() if value is not None])
    is_constrained = max_residual is not None or max_l1 is not None
    capabilities = () if is_constrained else _SPLITTING_CAPABILITIES
    _refuse_pairs(name, [text for needed, text in penalty.get_requirements().items() if needed not in capabilities])
    _refuse_pairs(name, ["lam, which it replaces"] if is_constrained and lam is not None else [])
    if max_residual is not None:
        return ConstrainedFormulation(name, ResidualConstraint, max_residual, tol)
    if max_l1 is not None:
        return ConstrainedFormulation(name, L1Constraint, max_l1, tol)
    with LoadingGuard():  # SciPy's filters and sparse solvers are slow to import
        from fastsep.coding.formulations.absolute import AbsoluteFormulation
        from fastsep.coding.formulations.measured import MeasuredFormulation

    return AbsoluteFormulation(name, tol) if shape is None else MeasuredFormulation(operator, shape, tol)
