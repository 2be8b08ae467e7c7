"""The package's imports agree with the dependencies that it declares."""

import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
DEVELOPMENT_EXTRAS = {"bench", "docs", "lint", "test"}


def modules(requirements):
    names = {re.match(r"[\w.-]+", requirement)[0] for requirement in requirements}
    return {{"scikit-learn": "sklearn"}.get(name, name) for name in names}


def imports():
    """Yield (file, module) for each import, also inside functions and by a literal name."""
    for path in (ROOT / "clmpy").rglob("*.py"):
        file = path.relative_to(ROOT).as_posix()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            match node:
                case ast.Import(names=names):
                    yield from ((file, alias.name) for alias in names)
                case ast.ImportFrom(module=module, level=0):
                    yield file, module
                case ast.Call(func=function, args=[ast.Constant(str(module))]):
                    if ast.unparse(function).endswith(("import_module", "import_extra")):
                        yield file, module


def test_the_imported_packages_are_the_declared_ones():
    declared = modules(PROJECT["dependencies"])
    for extra, requirements in PROJECT["optional-dependencies"].items():
        if extra not in DEVELOPMENT_EXTRAS:
            declared |= modules(requirements)
    imported = {module.split(".")[0] for _, module in imports()}
    assert imported - sys.stdlib_module_names - {"clmpy"} == declared


def test_one_file_imports_the_internals_of_numba():
    users = {file for file, module in imports() if module.startswith(("numba.", "llvmlite"))}
    assert users == {"clmpy/numerics/compiled.py"}
