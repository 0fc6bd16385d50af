"""The fork servers of a run: the target's, and the base's or the floor's."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

from .. import targets
from ..change import Change
from ..targets import base as bases
from ..workers.launcher import fork_server
from ..workers.messages import Watching
from .settings import Settings


class Served(NamedTuple):
    target: targets.Target
    # The folder of the fork server that has imported it.
    home: Path


class Servers(NamedTuple):
    # What the target's workers trace.
    change: Change
    target: Served
    base: Served | None = None
    floor: Served | None = None


def start_servers(
    target: targets.Target, base: bases.Base, change: Change, settings: Settings, stack: contextlib.ExitStack
) -> Servers:
    def serve(tree: targets.Target, shows_output: bool = False, probes: object = ()) -> Served:
        server = fork_server(
            tree.root, settings.device, (), Watching(shows_output), (), json.dumps(probes or {}).encode()
        )
        return Served(tree, stack.enter_context(server))

    if base.is_the_same and base.target and not target.version:
        # A checkout of a release has the faults that are on record for that release.
        target = dataclasses.replace(target, version=base.target.version)
    traced = serve(target, settings.shows_output, change.probes())
    if base.target and not base.is_the_same:
        return Servers(change, traced, base=serve(base.target))
    return Servers(change, traced, floor=serve(base.floor) if base.floor else None)
