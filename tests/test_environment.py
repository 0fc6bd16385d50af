"""What the suite says about the installed packages. Each test lays metadata of its own over the real."""

import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from lora_conformance.harness import environment
from lora_conformance.harness.errors import CannotTest
from lora_conformance.kernels.bridge import requirements

ROOT = Path(__file__).parents[1]
DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
FLOORS = dict(entry.split(">=") for entry in DEPENDENCIES if ">=" in entry)


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def add(name, version, provides=""):
        folder = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (folder / "top_level.txt").write_text(provides)

    return add


@pytest.fixture
def uninstall(monkeypatch):
    def hide(name):
        find = metadata.Distribution.discover
        monkeypatch.setattr(
            metadata.Distribution,
            "discover",
            lambda **query: (found for found in find(**query) if found.name != name),
        )

    return hide


def test_every_floor_is_accepted(install):
    for name, version in FLOORS.items():
        install(name, version)
    assert environment.require_supported() is None


@pytest.mark.parametrize("name", FLOORS)
def test_a_package_below_its_floor_is_named(install, name):
    install(name, "0.1")
    with pytest.raises(CannotTest) as caught:
        environment.require_supported()
    assert str(caught.value) == f"{name} 0.1 is too old; the suite needs {name}>={FLOORS[name]}"


def test_one_line_names_all_that_is_too_old(install):
    install("torch", "2.8.0+cu128")
    install("triton", "3.4.0")
    with pytest.raises(CannotTest, match=r"^torch 2.8.0\+cu128 is too old, triton 3.4.0 is too old; .*$"):
        environment.require_supported()


@pytest.mark.parametrize("version", ["2.9.1a0+git1234567", "2.16.0.dev20261201+cu130", "custom"])
def test_a_vendors_build_is_accepted(install, version):
    install("torch", version)
    assert environment.require_supported() is None


def test_a_missing_package_is_named(uninstall):
    uninstall("pytest-xdist")
    with pytest.raises(CannotTest, match=r"^pytest-xdist is not installed; "):
        environment.require_supported()


def test_triton_is_found_under_another_name(install, uninstall):
    uninstall("triton")
    install("pytorch-triton-rocm", "3.4.0+git1234567", provides="triton")
    with pytest.raises(CannotTest, match=r"^triton 3.4.0\+git1234567 is too old; "):
        environment.require_supported()


@pytest.mark.parametrize("version", ["3.5.1", "3.6.0+git1234567", "3.9.0"])
def test_there_is_no_note_where_the_speed_up_is_on(install, version):
    install("triton", version)
    assert environment.interpreter_note() is None


@pytest.mark.parametrize("version", ["3.50.0", "9.0.0"])
def test_the_note_names_a_triton_with_no_speed_up(install, version):
    install("triton", version)
    assert f"speed-up is off on Triton {version}," in environment.interpreter_note()


def test_the_checks_import_nothing_that_they_judge():
    script = (
        "import sys; from lora_conformance.harness import environment\n"
        "environment.require_supported(); environment.interpreter_note(); print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True)
    assert not set(done.stdout.split()) & {*FLOORS, "xdist"}


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("sglang-1.0.1.dist-info/METADATA", "Requires-Dist: transformers==5.19.0\n"),
        ("pyproject.toml", 'dependencies = ["sentence-transformers==9.0", "transformers==5.19.0"]\n'),
    ],
    ids=["wheel", "checkout"],
)
@pytest.mark.parametrize(
    ("installed", "line"),
    [
        ("5.3.0", "it asks for transformers 5.19.0, and fails with 5.3.0: ImportError: gone"),
        ("5.19.0", "ImportError: gone"),
    ],
    ids=["older", "as asked"],
)
def test_a_failed_import_names_only_an_older_transformers(install, tmp_path, file, text, installed, line):
    install("transformers", installed)
    (tmp_path / "root" / file).parent.mkdir(parents=True)
    (tmp_path / "root" / file).write_text(text)
    assert requirements.explained(ImportError("gone"), tmp_path / "root") == line


def test_ci_runs_the_floors():
    lines = (ROOT / "constraints-oldest.txt").read_text().splitlines()
    pinned = dict(line.split("==") for line in lines if not line.startswith("#"))
    assert {name for name, version in FLOORS.items() if pinned.get(name) != version} == {"numpy", "torch"}
