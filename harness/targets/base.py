"""Turns what `--base` says into the SGLang that a target is compared with."""

import contextlib
import dataclasses
import filecmp
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from ...cases.inputs import BadInput
from ..errors import CannotTest, one_line
from . import PINNED, Target, cache, git, resolve

# What a build, an installation or a run adds or leaves out, and that has no bearing on LoRA.
_NOT_SOURCE = re.compile(r"__pycache__|multimodal_gen|test|_version\.py|\..*|.*\.(so|md)")


@dataclass(frozen=True)
class Base:
    target: Target | None = None
    # The user named it, so a run cannot do without.
    is_asked_for: bool = False
    # Why there is none, although `--base none` was not given.
    obstacle: str | None = None
    # The files that differ, relative to the `sglang` package.
    differing: tuple[str, ...] = ()
    # With nothing to compare, the pinned release still says which cases a later target must run.
    floor: Target | None = None
    floor_obstacle: str | None = None

    @property
    def is_the_same(self) -> bool:
        """Every failure would be inherited, so there is nothing to compare."""
        return self.target is not None and not self.differing


def source_files(root: Path) -> list[str]:
    """Relative to the `sglang` package."""
    package, found = root / "sglang", []
    for folder, folders, files in os.walk(package, followlinks=True):
        folders[:] = [name for name in folders if not _NOT_SOURCE.fullmatch(name)]
        inside = Path(folder).relative_to(package)
        found += [str(inside / name) for name in files if not _NOT_SOURCE.fullmatch(name)]
    return sorted(name for name in found if (package / name).is_file())


def _differing(first: Target, second: Target) -> Iterator[str]:
    if first.root != second.root:
        ours, theirs = set(source_files(first.root)), set(source_files(second.root))
        for name in sorted(ours | theirs):
            one, other = (f"{tree.root}/sglang/{name}" for tree in (first, second))
            if name not in ours or name not in theirs or not filecmp.cmp(one, other, shallow=False):
                yield name


def _release_behind(version: Version | None) -> Version:
    if version is None:
        return PINNED
    if not version.is_prerelease:
        return Version(version.public)
    # A build between two releases counts on from the last.
    return max((release for release in cache.published_releases() if release < version), default=PINNED)


def _default(target: Target) -> Base:
    try:
        return Base(resolve(str(_release_behind(target.version))))
    except (BadInput, CannotTest) as error:
        return Base(obstacle=one_line(error))


def _commit_named(spec: str, target: Target) -> str | None:
    """A release's number means the release, even where a branch has that name."""
    in_checkout = any((folder / ".git").exists() for folder in (target.root, *target.root.parents))
    if not in_checkout or re.fullmatch(r"\d+(\.\d+)+(\.post\d+)?|installed", spec):
        return None
    return git.commit_of(target.root, spec)


@contextlib.contextmanager
def _named(target: Target, spec: str | None) -> Iterator[Base]:
    if spec is None or spec == "none":
        yield _default(target) if spec is None else Base()
        return
    with contextlib.ExitStack() as stack:
        try:
            if (commit := _commit_named(spec, target)) and (repository := git.repository_of(target.root)):
                found = dataclasses.replace(
                    stack.enter_context(git.exported(repository, commit)), spec=commit
                )
                if not (found.root / "sglang/srt").is_dir():
                    raise BadInput("that revision holds no SGLang")
            else:
                found = resolve(spec)
        except (BadInput, CannotTest) as error:
            unknown = "it is no release, wheel file or directory, and no revision of the target's repository"
            cause = unknown if str(error).startswith("--sglang") else one_line(error)
            raise BadInput(f"cannot use --base {spec!r}: {cause}") from None
        yield Base(found, is_asked_for=True)


def _with_a_floor(base: Base, target: Target) -> Base:
    version = target.version or (base.target and base.target.version)
    if base.obstacle or (version and version < PINNED):
        return base
    try:
        floor = resolve(str(PINNED))
    except (BadInput, CannotTest) as error:
        obstacle = f"SGLang {PINNED} cannot be had to say which cases must run: {one_line(error)}"
        return dataclasses.replace(base, floor_obstacle=obstacle)
    return dataclasses.replace(base, floor=floor) if any(_differing(target, floor)) else base


@contextlib.contextmanager
def of(target: Target, spec: str | None) -> Iterator[Base]:
    """A git revision lasts as long as the block."""
    with _named(target, spec) as base:
        differing = tuple(_differing(target, base.target)) if base.target else ()
        yield dataclasses.replace(base, differing=differing) if differing else _with_a_floor(base, target)
