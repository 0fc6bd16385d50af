"""What --sglang accepts, and the cache behind it."""

import base64
import errno
import hashlib
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from packaging.version import Version

from lora_conformance.harness import targets

SOURCE = b"answer = 42\n"


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    monkeypatch.setenv("LORA_CONFORMANCE_CACHE", str(tmp_path / "cache"))
    digest = base64.urlsafe_b64encode(hashlib.sha256(SOURCE).digest()).rstrip(b"=").decode()
    path = tmp_path / "index" / "sglang-9.9-py3-none-any.whl"
    path.parent.mkdir()
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("sglang/srt/a.py", SOURCE)
        archive.writestr("sglang-9.9.dist-info/RECORD", f"sglang/srt/a.py,sha256={digest},12\n")
        archive.writestr(
            "sglang-9.9.dist-info/METADATA", "Metadata-Version: 2.1\nName: sglang\nVersion: 9.9\n"
        )
        archive.writestr("sglang-9.9.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(path.parent))
    return path


def test_a_release_comes_through_the_users_pip_settings_and_then_from_the_cache(wheel):
    first = targets.resolve("9.9")
    wheel.unlink()
    assert targets.resolve("v9.9") == first
    assert first.version == Version("9.9")


def test_a_read_only_cache_that_holds_the_release_is_only_read(wheel, monkeypatch):
    first = targets.resolve("9.9")

    def read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    # Permissions would not bind root.
    for owner, name in ((os, "mkdir"), (os, "open"), (Path, "write_bytes")):
        monkeypatch.setattr(owner, name, read_only)
    assert targets.resolve("9.9") == first
    assert targets.releases_between(first.version, first.version) == [first.version]


def test_a_damaged_cache_is_replaced_with_one_line(wheel, capsys):
    source = targets.resolve(str(wheel)).root / "sglang/srt/a.py"
    source.write_text("answer = 41\n")
    targets.resolve(str(wheel))
    assert source.read_bytes() == SOURCE
    assert capsys.readouterr().err.count("\n") == 1


def test_parallel_runs_share_the_cache(wheel):
    with ThreadPoolExecutor(8) as threads:
        (root,) = {target.root for target in threads.map(targets.resolve, [str(wheel)] * 8)}
    assert (root / "sglang/srt/a.py").read_bytes() == SOURCE


def test_a_checkout_has_no_version_whatever_a_build_left_in_it(tmp_path):
    (tmp_path / "python/sglang/srt").mkdir(parents=True)
    (tmp_path / ".git").mkdir()
    (tmp_path / "python/sglang/_version.py").write_text("version = '0.5.11'")
    assert targets.resolve(str(tmp_path)) == targets.Target(tmp_path / "python", None, str(tmp_path))


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("nonsense", "is not a release"),
        ("", "is not a release"),
        (".", "holds no SGLang"),
        ("0.5.9", "older than 0.5.10"),
        ("9.8", "no release 9.8"),
        ("installed", "not installed"),
    ],
)
def test_a_bad_target_gets_one_line_and_exit_2(wheel, command, spec, cause):
    done = command("run", "--sglang", spec)
    (line,) = [line for line in (done.stdout + done.stderr).splitlines() if "fetching" not in line]
    assert done.returncode == 2, line
    assert cause in line


def test_a_failed_download_gets_exit_125(wheel, command):
    wheel.unlink()
    done = command("run", "--sglang", "9.9")
    assert done.returncode == 125
    assert "cannot fetch SGLang 9.9" in done.stderr.splitlines()[-1]


def test_a_target_without_lora_is_never_a_pass(wheel, command):
    done = command("run", "--sglang", wheel, "-n0", "-k", "fallback")
    assert done.returncode == 125
    assert "there is no module sglang.srt.lora.lora_manager" in done.stdout
