"""The fork servers of a run: the target's, and the base's or the floor's."""

import contextlib
import dataclasses
from pathlib import Path
from typing import NamedTuple

from .. import targets
from ..targets import base as bases
from ..workers.launcher import fork_server
from ..workers.messages import Watching
from .settings import Settings


class Served(NamedTuple):
    target: targets.Target
    # The folder of the fork server that has imported it.
    home: Path


class Servers(NamedTuple):
    target: Served
    base: Served | None = None
    floor: Served | None = None


def start_servers(
    target: targets.Target, base: bases.Base, settings: Settings, stack: contextlib.ExitStack
) -> Servers:
    def serve(tree: targets.Target, shows_output: bool = False) -> Served:
        home = stack.enter_context(fork_server(tree.root, settings.device, watching=Watching(shows_output)))
        return Served(tree, home)

    if base.target and not base.is_the_same:
        return Servers(serve(target, settings.shows_output), base=serve(base.target))
    if base.target and not target.version:
        # A checkout of a release has the faults that are on record for that release.
        target = dataclasses.replace(target, version=base.target.version)
    return Servers(serve(target, settings.shows_output), floor=serve(base.floor) if base.floor else None)
