import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import real_servers
import server_faults

from lora_conformance.cases import files
from lora_conformance.cli import check as check_command
from lora_conformance.cli.main import main
from lora_conformance.harness import targets
from lora_conformance.harness.evaluate import evaluator


@pytest.fixture(scope="session")
def pinned_release():
    return targets.resolve(str(targets.PINNED))


@pytest.fixture(scope="session")
def judge(pinned_release):
    with evaluator(pinned_release) as made:
        yield made


@pytest.fixture(scope="session")
def pinned_case():
    return lambda name: files.load(Path(__file__).parents[1] / "fixtures/pinned" / f"{name}.json")


@pytest.fixture(scope="session")
def copy_sglang(pinned_release):
    """Makes a source tree with no version. `additions` maps a file to code of ours that goes at its end."""

    def copy(root, additions=None):
        left_out = shutil.ignore_patterns("_version.py", "multimodal_gen", "*.so", "__pycache__")
        shutil.copytree(pinned_release.root / "sglang", root / "sglang", ignore=left_out)
        for name, code in (additions or {}).items():
            with (root / "sglang" / name).open("a") as file:
                file.write(code)
        return root

    return copy


@pytest.fixture(scope="module")
def real_server(copy_sglang, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    tree = copy_sglang(folder / "tree", server_faults.SWITCHED_FAULTS)
    with real_servers.started(tree, real_servers.tiny_model(folder / "model")) as server:
        yield server


@pytest.fixture
def command(tmp_path):
    """Runs `lora-conformance` as a user would, in a scratch folder."""

    def run(*words, **environment):
        program = [sys.executable, "-m", "lora_conformance.cli.main", *map(str, words)]
        return subprocess.run(
            program, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
        )

    return run


@pytest.fixture
def check(judge, tmp_path, monkeypatch, capsys):
    """Runs `check` on workers that have imported SGLang already. Returns its exit code and its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(check_command, "evaluator", lambda _: contextlib.nullcontext(judge))

    def run(*words):
        code = main(["check", "--sglang", "1.0.1", *words])
        return code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def one_line_error(capsys, tmp_path, monkeypatch):
    """Runs a command that must stop early, and returns its exit code and its only line."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        code = main(list(map(str, words)))
        (line,) = capsys.readouterr().err.splitlines()
        assert "LORA_CONFORMANCE_DEBUG" not in line
        return code, line

    return run
