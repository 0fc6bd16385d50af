"""Turns what `--base` says into the SGLang that a target is compared with."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass

from packaging.version import Version

from ...cases.inputs import BadInput
from ..errors import CannotTest, one_line
from . import PINNED, Target, cache, git, resolve


@dataclass(frozen=True)
class Base:
    target: Target | None = None
    # The user named it, so a run cannot do without.
    is_asked_for: bool = False
    # Why there is none, although `--base none` was not given.
    obstacle: str | None = None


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
def of(target: Target, spec: str | None) -> Iterator[Base]:
    """A git revision lasts as long as the block."""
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
