"""The solvers by name, with the capabilities that each has and the options that it takes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from fastsep import _checks
from fastsep._loading import LoadingGuard
from fastsep.backends.protocol import SparseCodes
from fastsep.coding.problem import CodingProblem
from fastsep.coding.solvers.admm import Admm
from fastsep.coding.solvers.base import Solver
from fastsep.coding.solvers.dense import PerImageSolver
from fastsep.coding.solvers.fista import Fista
from fastsep.coding.solvers.unfused_fista import UnfusedFista
from fastsep.coding.solvers.working_set import WorkingSetSolver
from fastsep.penalties.additive import Capability
from fastsep.penalties.penalty_sum import PenaltySum

type SolverFactory = Callable[[CodingProblem, SparseCodes | None], Solver]


def _configure_working_set(tol: float) -> SolverFactory:
    return partial(WorkingSetSolver, tol=tol)


def _configure_fista(tol: float, step: str = "niht", *, accelerated: bool = True, fused: bool = True) -> SolverFactory:
    _checks.check_choice(step, "step", ("niht", "fixed"))
    if fused:
        return partial(PerImageSolver, partial(Fista, accelerated=accelerated, niht=step == "niht"))
    return partial(UnfusedFista, accelerated=accelerated, niht=step == "niht")


def _configure_admm(tol: float, **options: Any) -> SolverFactory:
    options = {name: _checks.check_number(value, name) for name, value in options.items()}
    if options.get("relaxation", 1) >= 2:
        raise ValueError(f"relaxation must be below 2, not {options['relaxation']}")
    return partial(PerImageSolver, partial(Admm, **options))


class _SolverEntry(NamedTuple):
    name: str
    configure: Callable[..., SolverFactory]  # validates the options
    capabilities: frozenset[Capability]
    option_names: tuple[str, ...] = ()

    def find_unsupported(self, requirements: dict[Capability, str], options: dict[str, Any]) -> list[str]:
        """What this solver cannot take."""
        penalties = [name for capability, name in requirements.items() if capability not in self.capabilities]
        return penalties + [name for name in options if name not in self.option_names]


_ELEMENTWISE = frozenset({Capability.ELEMENTWISE_PROX})
_COUPLED = frozenset({Capability.RIDGE, Capability.SMOOTHNESS, Capability.GROUP_NORM})
_FUSED = _ELEMENTWISE | {Capability.RIDGE, Capability.NO_DUAL}
_UNFUSED = _COUPLED | {Capability.PROXIMAL_TERMS}
# A name may have several implementations. The first that fits is taken, and by "auto" the first of any name.
_SOLVERS = (
    _SolverEntry("working-set", _configure_working_set, _ELEMENTWISE),
    _SolverEntry("working-set", _configure_working_set, _COUPLED),
    _SolverEntry("fista", _configure_fista, _FUSED, ("step",)),
    _SolverEntry("fista", partial(_configure_fista, fused=False), _UNFUSED, ("step",)),
    _SolverEntry("ista", partial(_configure_fista, accelerated=False), _FUSED, ("step",)),
    _SolverEntry("ista", partial(_configure_fista, accelerated=False, fused=False), _UNFUSED, ("step",)),
    _SolverEntry("admm", _configure_admm, _ELEMENTWISE | {Capability.RIDGE}, ("rho", "relaxation")),
)
_NAMES = ("auto", *dict.fromkeys(entry.name for entry in _SOLVERS))


def select_solver(name: str, penalty: PenaltySum, tol: float, **options: Any) -> SolverFactory:
    """The solver's constructor. A combination that cannot work is refused here, before any work."""
    _checks.check_choice(name, "solver", _NAMES)
    options = {option: value for option, value in options.items() if value is not None}
    requirements = penalty.get_requirements()
    alternative = None
    for entry in _SOLVERS:
        if not entry.find_unsupported(requirements, options):
            if name in ("auto", entry.name):
                return entry.configure(tol, **options)
            alternative = alternative or entry.name
    if alternative is None:
        raise ValueError(f"no solver takes {' together with '.join(dict.fromkeys([*requirements.values(), *options]))}")
    unsupported = min(
        (entry.find_unsupported(requirements, options) for entry in _SOLVERS if entry.name == name), key=len
    )
    raise ValueError(f'{unsupported[0]} does not work with solver="{name}"; use solver="{alternative}"')


def create_certified_solver(
    create_solver: SolverFactory, problem: CodingProblem, initial_codes: SparseCodes | None, tol: float, max_iter: int
) -> Solver:
    """The solver, with a gap that is a bound also where some codes are free."""
    regularizer = problem.regularizer
    if not regularizer.has_free_codes:
        return create_solver(problem, initial_codes)
    with LoadingGuard():  # SciPy's sparse solvers are slow to import
        from fastsep.coding.solvers.free_codes import FreeCodeSolver, fit_smooth_free_codes

    if initial_codes is None and regularizer.quadratic is not None:
        initial_codes = fit_smooth_free_codes(problem)
    solver = create_solver(problem, initial_codes)
    return FreeCodeSolver(solver, problem, tol, max_iter) if regularizer.has_dual else solver
