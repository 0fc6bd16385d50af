"""The folders import only what docs/architecture.md allows, and install under one name."""

import ast
import importlib.util
import re
import tomllib
from pathlib import Path

import pytest

from lora_conformance.cases.checks import kinds
from lora_conformance.models.registry import FAMILIES

ROOT = Path(__file__).parents[1]
DATA = ("cases", "models")
MAY_IMPORT = {
    "conformance": ("strategies", "fixtures"),
    "fixtures": ("harness", "strategies", *DATA),
    "cli": ("harness", *DATA),
    "harness": ("kernels", "reference", "strategies", "moved", *DATA),
    "kernels": DATA,
    "reference": DATA,
    "strategies": ("moved", *DATA),
    "cases": ("models",),
    "models": ("cases.types", "cases.inputs", "cases.noise", "cases.images"),
}
MUST_NOT_IMPORT = {folder: {"sglang", "triton"} for folder in MAY_IMPORT} | {
    "kernels": set(),
    "strategies": {"sglang", "triton", "torch"},
    **{folder: {"sglang", "triton", "torch", "hypothesis"} for folder in DATA},
}
SOURCES = [ROOT / "moved.py", *(path for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py"))]


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        package = ".".join(("lora_conformance", *path.parent.relative_to(ROOT).parts))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from ((path, f"{module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_what_it_may(folder):
    allowed = tuple(f"lora_conformance.{name}." for name in (folder, *MAY_IMPORT[folder]))
    found = list(imports(folder))
    assert found
    assert [
        (path, name)
        for path, name in found
        if name.startswith("lora_conformance") and not f"{name}.".startswith(allowed)
    ] == []
    barred = [(path, name) for path, name in found if name.partition(".")[0] in MUST_NOT_IMPORT[folder]]
    # A derived model is built by transformers.
    assert [
        (path, name) for path, name in barred if (path.parent.name, name[:5]) != ("derived", "torch")
    ] == []


def test_the_wheel_lists_every_folder_of_source():
    listed = set(tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"])
    files = [
        path
        for folder in MAY_IMPORT
        for kind in ("py", "json")
        for path in (ROOT / folder).rglob(f"*.{kind}")
    ]
    assert {".".join(("lora_conformance", *path.parent.relative_to(ROOT).parts)) for path in files} <= listed


def test_our_kernels_folder_does_not_shadow_the_package_of_that_name():
    assert not (ROOT / "kernels" / "__init__.py").exists()


def test_only_workers_import_the_code_that_runs_in_them():
    importers = {
        path.name for path, name in imports("harness") if name.startswith("lora_conformance.kernels")
    }
    assert importers <= {"fork_server.py", "script_host.py", "environment.py"}


def test_checks_in_a_worker_know_no_driver():
    drivers = {name for _, name in imports("kernels/checks") if ".drivers." in name}
    assert {name.split(".")[3] for name in drivers} == {"interface", "registry", "tensors"}


def test_each_check_has_one_file_on_each_side_of_the_worker():
    names = {f"{name.replace('-', '_')}.py" for name in kinds()}
    assert {path.name for path in (ROOT / "kernels/checks").glob("*.py")} == names
    assert {path.name for path in (ROOT / "harness/checks").glob("*.py")} == names | {"base.py"}


def test_no_code_branches_on_a_checks_name():
    branch = re.compile(r"\bcheck\s*(==|!=|(not )?in \()|match \S*check\b")
    assert [path for path in SOURCES if branch.search(path.read_text())] == []


def test_few_files_outside_models_name_a_family():
    named = re.compile("|".join(name[:6].replace("_", ".?") for name in FAMILIES), re.IGNORECASE)
    outside = [path for path in SOURCES if not path.is_relative_to(ROOT / "models")]
    assert len([path for path in outside if named.search(path.read_text())]) <= 6
