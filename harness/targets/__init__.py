"""Turns what `--sglang` says into a tree of source files."""

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from ...cases.inputs import BadInput
from ..errors import CannotTest
from . import cache

PINNED = Version("1.0.1")
OLDEST = Version("0.5.10")


@dataclass(frozen=True)
class Target:
    # The folder that holds the `sglang` package.
    root: Path
    version: Version | None
    # What to give `--sglang` to get this target again.
    spec: str

    @property
    def name(self) -> str:
        return f"sglang {self.version or self.spec}"


def as_release(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def too_old(version: Version) -> str:
    return f"SGLang {version} is older than {OLDEST}, the oldest release that this suite supports"


def releases_between(first: Version, last: Version) -> list[Version]:
    """Both ends included, and post releases too."""
    if first < OLDEST:
        raise BadInput(too_old(first))
    published = cache.published_releases()
    for end in (first, last):
        if end not in published:
            raise BadInput(f"SGLang has no release {end} with a wheel for this platform")
    return [version for version in published if first <= version <= last]


def _version_in(root: Path) -> Version | None:
    names = [
        path.name.removeprefix("sglang-").removesuffix(".dist-info")
        for path in root.glob("sglang-*.dist-info")
    ]
    built = root / "sglang/_version.py"
    # In a checkout this file is left over from some build, and says nothing about the commit.
    in_checkout = (root / ".git").exists() or (root.name == "python" and (root.parent / ".git").exists())
    if built.is_file() and not in_checkout:
        names += re.findall(r"version = ['\"]([^'\"]+)['\"]", built.read_text(errors="replace"))
    return next((version for name in names if (version := as_release(name)) and any(version.release)), None)


def _in_directory(directory: Path, spec: str) -> Target:
    candidates = (
        directory,
        directory / "python",
        *([directory.parent] if directory.name == "sglang" else []),
    )
    root = next((path for path in candidates if (path / "sglang/srt").is_dir()), None)
    if root is None:
        raise BadInput(f"{directory} holds no SGLang: neither sglang/srt nor python/sglang/srt is there")
    version = _version_in(root)
    if version and Version(version.base_version) < OLDEST:
        raise CannotTest(too_old(version))
    return Target(root, version, spec)


def _installed() -> Path | None:
    found = importlib.util.find_spec("sglang")
    return Path(found.origin).resolve().parent if found and found.origin else None


def resolve(spec: str | None) -> Target:
    if spec is None:
        spec = "installed" if _installed() else str(PINNED)
    if spec == "installed":
        package = _installed()
        if package is None:
            raise BadInput(
                "SGLang is not installed here; give --sglang a release, a wheel file or a directory"
            )
        return _in_directory(package.parent, spec)
    if version := as_release(spec):
        if version < OLDEST:
            raise BadInput(too_old(version))
        return _in_directory(cache.release(version), str(version))
    try:
        path = Path(spec).expanduser().resolve(strict=True)
    except (OSError, RuntimeError, ValueError):
        path = None
    if not spec or path is None:
        raise BadInput(f"--sglang {spec!r} is not a release, a wheel file, a directory or 'installed'")
    return _in_directory(path if path.is_dir() else cache.wheel(path), str(path))
