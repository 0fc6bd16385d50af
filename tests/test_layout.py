"""The folders import only what docs/internals.md allows, and install under one name."""

import ast
import importlib.util
import re
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest

from lora_conformance.cases.checks import kinds
from lora_conformance.harness.checks import CHECKS
from lora_conformance.models.registry import FAMILIES

ROOT = Path(__file__).parents[1]
DATA = ("cases", "models")
MAY_IMPORT = {
    "conformance": ("strategies", "fixtures"),
    "fixtures": ("harness", "strategies", *DATA),
    "cli": ("harness", *DATA),
    # `harness.suite` starts the command in a process of its own.
    "harness": ("cli.main", "kernels", "reference", "strategies", *DATA),
    "kernels": DATA,
    "reference": DATA,
    "strategies": DATA,
    "cases": ("models",),
    "models": ("cases.types", "cases.inputs", "cases.noise", "cases.images"),
}
MUST_NOT_IMPORT = {folder: {"sglang", "triton"} for folder in MAY_IMPORT} | {
    "kernels": set(),
    "strategies": {"sglang", "triton", "torch"},
    **{folder: {"sglang", "triton", "torch", "hypothesis"} for folder in DATA},
}


def sources(folder):
    """The templates of exported scripts are never imported."""
    return [path for path in (ROOT / folder).rglob("*.py") if path.parent.name != "templates"]


SOURCES = [path for folder in MAY_IMPORT for path in sources(folder)]


def imports(folder):
    for path in sources(folder):
        package = ".".join(("lora_conformance", *path.parent.relative_to(ROOT).parts))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from ((path, f"{module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Constant) and re.fullmatch(
                r"lora_conformance(\.\w+)+", str(node.value)
            ):
                yield path, node.value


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


def test_reading_a_case_loads_no_other_folder():
    script = """
import pathlib, sys
from lora_conformance.cases import facts, limits, wording
for name in ("kv-replication", "batch-races-unload", "auto-runner", "foreign-token-sentinel"):
    case = limits.load_runnable(pathlib.Path("fixtures/pinned", name + ".json"))
    facts.facts(case), wording.describe(case)
print(*{name.split(".")[1] for name in sys.modules if name.startswith("lora_conformance.")})
"""
    done = subprocess.run([sys.executable, "-P", "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert set(done.stdout.split()) == set(DATA), done.stderr


def test_no_two_classes_have_one_name():
    names = Counter(
        name for path in SOURCES for name in re.findall(r"^class (\w+)", path.read_text(), re.MULTILINE)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_every_public_name_is_there():
    table = (ROOT / "docs/api.md").read_text()
    rows = re.findall(r"^\| `(\w+\.[\w.]+)` \| (.*?) \|", table, re.MULTILINE)
    assert rows
    for module, names in rows:
        found = vars(importlib.import_module(f"lora_conformance.{module}"))
        assert set(re.findall(r"`(\w+)`", names)) <= found.keys(), module


def test_the_wheel_lists_every_folder_of_source():
    listed = set(tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"])
    files = [
        path
        for folder in MAY_IMPORT
        for kind in ("py", "json", "html")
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


def test_each_file_that_the_source_names_is_there():
    """Whose fault an exception is depends on such names."""
    named = {name for path in sources("kernels") for name in re.findall(r'"(\w+/\w+\.py)"', path.read_text())}
    assert named
    assert [name for name in named if not (ROOT / "kernels" / name).exists()] == []


def test_each_kind_of_check_is_run_and_judged():
    runs = re.findall(r'^    "([\w-]+)":', (ROOT / "kernels/checks/__init__.py").read_text(), re.MULTILINE)
    assert set(runs) == CHECKS.keys() == {name for name, kind in kinds().items() if not kind.needs_a_server}


def test_no_code_branches_on_a_checks_name():
    branch = re.compile(r"\bcheck\s*(==|!=|(not )?in \()|match \S*check\b")
    assert [path for path in SOURCES if branch.search(path.read_text())] == []


def test_few_files_outside_models_name_a_family():
    named = re.compile("|".join(name[:6].replace("_", ".?") for name in FAMILIES), re.IGNORECASE)
    outside = [path for path in SOURCES if not path.is_relative_to(ROOT / "models")]
    assert len([path for path in outside if named.search(path.read_text())]) <= 6
