"""A launch with its adapters as `repair` would write them. Only their names and shapes are needed."""

import dataclasses
import itertools
import os
import shlex
from pathlib import Path
from typing import NamedTuple

from ...cases.inputs import BadInput
from ..adapters.repair import config_of
from ..adapters.update import AdapterUpdate
from ..adapters.writing import WEIGHTS
from . import command, given_files
from .adapter_folder import AdapterFolder
from .answer import Examiner
from .command import Command, NamedAdapter
from .given_files import GivenAdapter


class Repair(NamedTuple):
    adapter: str
    out: str
    command: str


class RepairedLaunch(NamedTuple):
    examiner: Examiner
    command: Command
    repairs: list[Repair]


def _free_name(folder: AdapterFolder, taken: set[Path]) -> Path:
    # The folder "." has no name to add to.
    beside = folder.path if folder.path.name else folder.path.resolve()
    stem = Path(folder.hub_id).name if folder.hub_id else beside
    names = (Path(f"{stem}-repaired{f'-{n}' if n > 1 else ''}") for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name) and name not in taken)


def _repaired(examiner: Examiner, given: GivenAdapter, out: Path) -> GivenAdapter | None:
    """None if it cannot be repaired, or if that would change nothing that SGLang reads."""
    folder = given.folder
    assert folder
    try:
        update = AdapterUpdate(examiner.files.model, folder)
        plain = update.plain(has_values=False)
    except BadInput:
        return None
    config, targets = config_of(update, plain), folder.config["target_modules"]
    as_read = folder.config | {"target_modules": sorted(targets) if isinstance(targets, list) else targets}
    has_one_scale = {
        term.scale for own in update.terms.values() for terms in own.values() for term in terms
    } == {plain.scale}
    is_plain = plain.shapes == folder.shapes and plain.config.items() <= as_read.items() and has_one_scale
    if is_plain and folder.encoding == "utf-8" and not given.others:
        return None
    written = AdapterFolder(out, config, plain.shapes, (out / WEIGHTS,), "utf-8", (), ())
    return GivenAdapter(str(out), given_files.carried(examiner.files.model, written), written)


def _entry(named: NamedAdapter, asked: Command, by_folder: list[tuple[AdapterFolder, Path]]) -> str:
    """A value of --lora-paths. The adapter keeps its name, so that no client has to change."""
    local, path = asked.pasted.local, named.path
    if out := next((out for folder, out in by_folder if folder.is_at(local(path))), None):
        # Under a container's mount, it lies beside the original there too.
        beside = str(Path(path).with_name(out.name)) if Path(path).name else str(out)
        path = beside if Path(local(beside)).resolve() == out.resolve() else str(out)
    return NamedAdapter(named.name or named.path, path, named.pinned).as_value


def repairs_of(examiner: Examiner, asked: Command, model: str) -> RepairedLaunch | None:
    adapters, repairs, by_folder = [], [], list[tuple[AdapterFolder, Path]]()
    for given in examiner.files.adapters:
        out = given.folder and _free_name(given.folder, {out for _, out in by_folder})
        if given.folder and out and (repaired := _repaired(examiner, given, out)):
            own = given.folder.hub_id or str(given.folder.path)
            paths = [f"./{path}" if path.startswith("-") else path for path in (own, str(out))]
            repairs.append(
                Repair(own, str(out), shlex.join(["lora-conformance", "repair", *paths, "--model", model]))
            )
            by_folder.append((given.folder, out))
            given = repaired
        adapters.append(given)
    if not repairs:
        return None
    if asked.adapters:
        pasted = asked.with_flags(lora_paths=[_entry(named, asked, by_folder) for named in asked.adapters])
        evaluator = examiner.verdicts.target.evaluator
        asked = command.read(pasted, evaluator.parse_flags(pasted.local_flags), evaluator.target.name)
    files = dataclasses.replace(examiner.files, adapters=adapters)
    return RepairedLaunch(dataclasses.replace(examiner, files=files), asked, repairs)
