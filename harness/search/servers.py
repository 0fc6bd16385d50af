"""The fork servers of a run: the target's, and the base's or the floor's."""

import contextlib
import dataclasses
from pathlib import Path

import msgspec

from .. import targets
from ..targets import base as bases
from ..workers.launcher import fork_server
from ..workers.messages import Watching
from .settings import Settings


class Served(msgspec.Struct):
    """An SGLang, and the folder of the fork server that has imported it."""

    root: str
    version: str | None
    spec: str
    home: str

    @property
    def target(self) -> targets.Target:
        return targets.Target(Path(self.root), targets.as_release(self.version or ""), self.spec)


class Servers(msgspec.Struct):
    target: Served
    base: Served | None = None
    floor: Served | None = None


def start_servers(
    target: targets.Target, base: bases.Base, settings: Settings, stack: contextlib.ExitStack
) -> Servers:
    def serve(tree: targets.Target, shows_output: bool = False) -> Served:
        home = stack.enter_context(fork_server(tree.root, settings.device, watching=Watching(shows_output)))
        return Served(str(tree.root), str(tree.version) if tree.version else None, tree.spec, str(home))

    if base.target and not base.is_the_same:
        return Servers(serve(target, settings.shows_output), base=serve(base.target))
    if base.target and not target.version:
        # A checkout of a release has the faults that are on record for that release.
        target = dataclasses.replace(target, version=base.target.version)
    return Servers(serve(target, settings.shows_output), floor=serve(base.floor) if base.floor else None)
