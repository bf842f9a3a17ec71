"""Each page's `python` and `bash` blocks run in turn, as one program. `sh` blocks need more than a test has."""

import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```(python|bash)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}
PREAMBLE = "import fastsep, subprocess, warnings; warnings.simplefilter('error')"
COMMAND = f'fastsep() {{ "{sys.executable}" -m fastsep "$@"; }}\n'


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run_without_a_warning(page, tmp_path):
    parts = [
        code if language == "python" else f"subprocess.run(['bash', '-ec', {COMMAND + code!r}], check=True)"
        for language, code in PAGES[page]
    ]
    program = [sys.executable, "-c", "\n".join([PREAMBLE, *parts])]
    subprocess.run(program, cwd=tmp_path, env=os.environ | {"MPLBACKEND": "agg", "PYTHONWARNINGS": "error"}, check=True)


def test_every_convolutional_class_of_sporco_is_listed():
    module_names = re.findall(r"^\| `(\w+\.\w+)` \|", (page := (ROOT / "docs/sporco.md").read_text()), re.MULTILINE)
    assert len(module_names) == 13
    for module_name in module_names:
        module = importlib.import_module(f"sporco.{module_name}")
        classes = [
            name for name, item in inspect.getmembers(module, inspect.isclass) if item.__module__ == module.__name__
        ]
        assert [name for name in classes if f"`{name}`" not in page and not name.endswith("Options")] == []
