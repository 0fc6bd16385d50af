"""The folders import only what docs/architecture.md allows, and install under one name."""

import ast
import importlib.util
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "conformance": ("strategies", "fixtures"),
    "fixtures": ("harness", "strategies"),
    "cli": ("harness", "strategies"),
    "harness": ("kernels", "reference", "strategies"),
    "kernels": ("strategies.cases",),
    "reference": ("strategies.cases",),
    "strategies": (),
}
MUST_NOT_IMPORT = {folder: {"sglang", "triton"} for folder in MAY_IMPORT} | {
    "kernels": set(),
    "strategies": {"sglang", "triton", "torch"},
}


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
        if name.startswith("lora_conformance") and not name.startswith(allowed)
    ] == []
    assert [(path, name) for path, name in found if name.partition(".")[0] in MUST_NOT_IMPORT[folder]] == []


def test_the_wheel_lists_every_folder_of_source():
    listed = set(tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"])
    files = [
        path
        for folder in MAY_IMPORT
        for kind in ("py", "json")
        for path in (ROOT / folder).rglob(f"*.{kind}")
    ]
    assert {".".join(("lora_conformance", *path.parent.relative_to(ROOT).parts)) for path in files} <= listed


def test_no_folder_shadows_a_package_of_the_same_name():
    assert [name for name in MAY_IMPORT if (ROOT / name / "__init__.py").exists()] == []
