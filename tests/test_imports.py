"""The import rules of docs/architecture.md, and the dotted names that the manual cites."""

import ast
import pkgutil
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A module may import from its own layer and from those below it.
LAYERS = [
    {"__main__", "cli"},
    {"experiments"},
    {"estimators", "plot", "_load"},
    {"restoration"},
    {"learning"},
    {"approximation", "chains"},
    {"coding"},
    {"banks"},
    {"backends"},
    {"penalties", "losses"},
    {"io"},
]
COMPILER_PACKAGES = {"numba", "llvmlite", "pyfftw", "cupy", "numba_cuda_mlir", "torch"}
# The algorithms that exist on the CPU alone, and the warm-up that compiles its kernels.
CPU_ONLY_MODULES = (
    "fastsep.restoration.",
    "fastsep.chains.",
    "fastsep.learning.methods.split",
    "fastsep.experiments.warmup",
)
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted(ROOT.glob("fastsep/**/*.py"))
    if path != ROOT / "fastsep/__init__.py"
}


def list_imports():
    """Each module with the dotted name of each thing that it imports, by statement or through `load_module`."""
    for module, tree in MODULES.items():
        for node in ast.walk(tree):
            match node:
                case ast.Import():
                    yield from ((module, alias.name) for alias in node.names)
                case ast.ImportFrom():
                    assert node.level == 0, f"{module} has a relative import"
                    yield from ((module, f"{node.module}.{alias.name}") for alias in node.names)
                case ast.Call(func=ast.Name("load_module"), args=[ast.Constant(name)]):
                    yield module, name


IMPORTS = list(list_imports())


def get_depth(name):
    package = name.split(".")[1]
    depths = [depth for depth, layer in enumerate(LAYERS) if package in layer]
    assert depths or package.startswith("_"), f"fastsep.{package} belongs to no layer"
    return depths[0] if depths else len(LAYERS)


def test_imports_point_down():
    own_imports = [(module, name) for module, name in IMPORTS if name.startswith("fastsep.")]
    assert len(own_imports) > len(MODULES)
    assert [(module, name) for module, name in own_imports if get_depth(name) < get_depth(module)] == []


def test_only_the_back_ends_import_the_compilers_and_fft_libraries():
    importers = {module for module, name in IMPORTS if name.split(".")[0] in COMPILER_PACKAGES}
    assert importers
    assert [module for module in importers if not module.startswith("fastsep.backends.")] == []


@pytest.mark.parametrize(("backend", "exceptions"), [("cpu", CPU_ONLY_MODULES), ("cuda", ())])
def test_a_back_end_is_reached_through_the_protocol(backend, exceptions):
    prefix = f"fastsep.backends.{backend}."
    allowed = (prefix, "fastsep.backends.__init__", *exceptions)
    assert [
        (module, name) for module, name in IMPORTS if name.startswith(prefix) and not module.startswith(allowed)
    ] == []


def test_no_module_uses_a_private_name_of_another():
    def is_private(name):
        return name.startswith("_") and not name.startswith("__")

    def find_defined_names(tree):
        for node in ast.walk(tree):
            match node:
                case (
                    ast.FunctionDef(name=name) | ast.Name(name, ast.Store()) | ast.Attribute(attr=name, ctx=ast.Store())
                ):
                    yield name

    defined_names = {module: set(filter(is_private, find_defined_names(tree))) for module, tree in MODULES.items()}
    package_names = set().union(*defined_names.values())
    foreign_uses = [
        (module, node.attr)
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and node.attr in package_names - defined_names[module]
        and ast.unparse(node.value) not in ("self", "cls", "super()")
    ]
    foreign_uses += [(module, name) for module, name in IMPORTS if re.fullmatch(r"fastsep\..+\._[a-zA-Z]\w*", name)]
    assert foreign_uses == []


def test_the_names_that_the_manual_cites_exist():
    packages = "|".join(sorted(set().union(*LAYERS)))
    pages = [(ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("methods.md", "architecture.md")]
    names = re.findall(rf"`((?:{packages})(?:\.\w+)+)(?<!\.py)`", "\n".join(pages))
    assert len(names) > 20
    for name in names:
        pkgutil.resolve_name(f"fastsep.{name}")
