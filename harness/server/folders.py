"""The adapters that a running server is given, as files that it can read."""

import contextlib
import json
import secrets
import shutil
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ...cases import noise
from ...cases.types import Rewriting
from ...models.derived.anatomy import magnitude
from ...models.keys import module_name
from ...models.projections import Projection, whole_sites
from ..adapters.update import AdapterUpdate
from ..adapters.writing import CONFIG, WEIGHTS, PlainAdapter, TensorInPieces, write_tensors

# The entries of a trained embedding table are far below 1.
_OF_A_TABLE = 1 / 8


@dataclass(frozen=True)
class Generated:
    """An adapter whose outputs are about as large as its inputs. Its values follow from the seed for ever."""

    modules: tuple[str, ...]
    rank: int = 1
    seed: int = 0
    zeros: str | None = None
    # None means all.
    experts: range | None = None
    # One head, and how many there are.
    kv_head: tuple[int, int] | None = None
    rewriting: Rewriting = Rewriting()  # noqa: RUF009
    size: float = 1

    def _values(self, one: Projection, side: str, expert: int, is_shared_outer: bool) -> noise.Floats:
        whose = "" if is_shared_outer and side == one.outer_side else expert
        bits = noise.bits(self.seed, f"{one.path}/{whose}/{side}", one.shape(side, self.rank))
        # Exact in both half precisions.
        values: noise.Floats = ((bits & 31) - 15.5) / 8
        if self.zeros == "crossed":
            name = f"{one.path}/{'' if is_shared_outer else expert}/zeros"
            has_it = noise.bits(self.seed, name, (self.rank,)) % 2 == (side == "A")
            values *= has_it[:, None] if side == "A" else has_it
        if side == "A":
            return values * self.size * (_OF_A_TABLE if one.is_table else magnitude(one.inputs))
        if self.kv_head and one.name in ("k_proj", "v_proj"):
            head, heads = self.kv_head
            values[np.arange(one.outputs) * heads // one.outputs != head] = 0
        return values * magnitude(self.rank)

    def plain(self, among: Sequence[Projection], is_shared_outer: bool) -> PlainAdapter:
        form, paths = self.rewriting, list(self.modules)
        rank, own = self.rank + form.padding, whole_sites(paths, among)
        if form.filled:
            layers = {one.layer for one in own} - {None}
            own = whole_sites(
                paths + [one.path for one in among if one.layer in layers and not one.experts], among
            )

        def factor(one: Projection, side: str, expert: int) -> torch.Tensor | None:
            if one.path not in self.modules or self.zeros in ("both", side):
                return None
            values = torch.from_numpy(self._values(one, side, expert, is_shared_outer and bool(one.experts)))
            by_rank = values if side == "A" else values.T / 2**form.doublings
            by_rank = torch.nn.functional.pad(by_rank, (0, 0, 0, form.padding))
            by_rank = by_rank.flip(0) if form.reversed_ranks else by_rank
            return by_rank if side == "A" else by_rank.T

        return PlainAdapter(
            own,
            rank,
            2**form.doublings,
            factor,
            lambda one: self.experts or range(one.experts),
            "packed" if is_shared_outer != form.repacked else "numbered",
            is_shared_outer,
        )


@dataclass(frozen=True)
class Written:
    folder: Path
    config: bytes

    def at(self, gain: float) -> Path:
        """Multiplies its scale. Call it while the adapter is not loaded."""
        text = self.config
        if gain != 1:
            config = json.loads(text)
            config["lora_alpha"] *= gain
            config["alpha_pattern"] = {
                key: gain * alpha for key, alpha in (config.get("alpha_pattern") or {}).items()
            }
            text = json.dumps(config).encode()
        (self.folder / CONFIG).write_bytes(text)
        for path in self.folder.iterdir():
            path.chmod(0o644)
        return self.folder


class SharedFolder:
    def __init__(self, path: Path) -> None:
        self._path = path

    @contextlib.contextmanager
    def scratch(self) -> Iterator[None]:
        """Removes what has been written inside the block. After an error, that is left until it is unloaded."""
        before = set(self._path.iterdir())
        yield
        for path in set(self._path.iterdir()) - before:
            shutil.rmtree(path)

    def _new(self) -> Path:
        (folder := self._path / secrets.token_hex(8)).mkdir()
        folder.chmod(0o755)
        return folder

    def write(self, plain: PlainAdapter) -> Written:
        write_tensors((folder := self._new()) / WEIGHTS, plain.tensors, plain.dtype)
        return Written(folder, json.dumps(plain.config).encode())

    def copy(self, update: AdapterUpdate, modules: Collection[str]) -> Written:
        """A user's adapter with its own keys and config. Any other modules than these have zeros."""
        folder, given = self._new(), update.folder
        keys = list(dict.fromkeys(key for pair in update.carried.pairs.values() for key in pair.keys))
        if all(module_name(key) in modules for key in keys):
            for path in {
                *given.files,
                *given.path.glob("*.safetensors"),
                *given.path.glob("*.safetensors.index.json"),
            }:
                shutil.copyfile(path, folder / path.name)
        else:

            def stored(key: str) -> TensorInPieces:
                return TensorInPieces(
                    key,
                    given.shapes[key],
                    lambda: [update.tensor(key)] if module_name(key) in modules else [],
                )

            write_tensors(folder / WEIGHTS, list(map(stored, keys)), update.dtype)
        return Written(folder, (given.path / CONFIG).read_bytes())
