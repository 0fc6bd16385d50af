"""What an adapter adds to each matrix of its model, whatever form its files have."""

import functools
import zipfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import safetensors
import torch
from packaging.version import Version

from ...cases.inputs import BadInput
from ...cases.launch_facts import ROUTERS
from ...cases.wording import listed
from ...models.derived import generated, settings
from ...models.derived.adapters import Carried, Pair
from ...models.derived.twins import Derived
from ...models.keys import expert_of, module_name
from ...models.projections import Projection, site_of, whole_sites
from ..deployments import given_files
from ..deployments.adapter_folder import AdapterFolder
from ..targets import as_release
from .writing import DTYPES, PlainAdapter

# From this release on, the A of PEFT's fused experts always takes the inputs.
_PEFT_TURNS_EXPERTS = Version("0.19.0.dev0")
# What has been read of a mapped file stays in the process's memory, until the file is opened anew.
_MOST_MAPPED = 256 << 20


class Term(NamedTuple):
    """One product `scale * B @ A` that is added to some rows of a matrix."""

    pair: Pair
    expert: int
    scale: float
    # The matrix's rows, and the first of B's that belongs to them.
    rows: tuple[range, ...]
    first_row: int


@functools.lru_cache(maxsize=64)
def row_numbers(rows: tuple[range, ...]) -> torch.Tensor:
    return torch.cat([torch.arange(span.start, span.stop, span.step) for span in rows])


@functools.lru_cache(maxsize=64)
def _overlap(one: tuple[range, ...], other: tuple[range, ...]) -> tuple[torch.Tensor, ...]:
    """The positions in each of the rows that both have."""
    _, *positions = np.intersect1d(row_numbers(one).numpy(), row_numbers(other).numpy(), return_indices=True)
    return tuple(map(torch.from_numpy, positions))


def _beyond_plain_lora(carried: Carried) -> Iterator[str]:
    yield from settings.beyond_plain_lora(carried.config)
    if carried.adds_a_token:
        yield "added tokens"
    routers = [module for module in carried.pairs if module.rpartition(".")[2] in ROUTERS]
    if names := sorted(set(map(module_name, (*carried.strays, *routers)))):
        yield f"tensors for {listed(names)}"
    if names := sorted({module_name(key) for key in carried.empty if carried.is_for_the_model(key)}):
        yield f"empty tensors for {listed(names)}, whose weights were never gathered"


class AdapterUpdate:
    """Only the files' headers are read until a value is asked for."""

    def __init__(self, model: Derived, folder: AdapterFolder) -> None:
        self.model, self.folder, self.carried = model, folder, given_files.carried(model, folder)
        if beyond := list(_beyond_plain_lora(self.carried)):
            raise BadInput(f"the adapter {folder.path} has what plain LoRA cannot say: {'; '.join(beyond)}")
        if not self.carried.pairs:
            raise BadInput(f"the adapter {folder.path} has no LoRA matrices")
        # By the matrix's path, and then by expert.
        self.terms: dict[str, dict[int, list[Term]]] = defaultdict(lambda: defaultdict(list))
        for module, pair in self.carried.pairs.items():
            self._enter(module, pair)
        self._bytes_read = 0
        # A 3-D tensor is asked for once for each expert.
        self.tensor = functools.lru_cache(maxsize=4)(self._read)

    def _enter(self, module: str, pair: Pair) -> None:
        placement, first_row = pair.placement, 0
        scale = settings.scale(self.folder.config, settings.path_for_patterns(module, placement))
        every = range(placement.matrix.experts) if placement.form in ("packed", "folded") else None
        for matrix in dict.fromkeys(matrix for matrix, _ in placement.pieces):
            rows = tuple(span for own, span in placement.pieces if own == matrix)
            for expert in every or [(matrix.experts and expert_of(f"{module}.")) or 0]:
                self.terms[matrix.path][expert].append(Term(pair, expert, scale, rows, first_row))
            first_row += sum(map(len, rows))

    @functools.cached_property
    def _holders(self) -> dict[str, Any]:
        """By key, the open file or the mapped pickle that has it."""
        holders: dict[str, Any] = {}
        for path in self.folder.files:
            if self.folder.is_pickled:
                tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
                holders |= dict.fromkeys(tensors, tensors)
            else:
                file: Any = safetensors.safe_open(path, "pt")
                holders |= dict.fromkeys(file.keys(), file)
        return holders

    def _read(self, key: str) -> torch.Tensor:
        if self._bytes_read > _MOST_MAPPED:
            del self._holders
            self._bytes_read = 0
        holder = self._holders[key]
        tensor: torch.Tensor = holder[key].detach() if self.folder.is_pickled else holder.get_tensor(key)
        self._bytes_read += tensor.nbytes
        return tensor

    def _dtype_of(self, key: str) -> str:
        holder = self._holders[key]
        if not self.folder.is_pickled:
            return str(holder.get_slice(key).get_dtype())
        return next(
            (name for name, dtype in DTYPES.items() if dtype == holder[key].dtype), str(holder[key].dtype)
        )

    @functools.cached_property
    def dtype(self) -> str:
        """One that holds every matrix as it is."""
        found = {self._dtype_of(key) for pair in self.carried.pairs.values() for key in pair.keys}
        if others := found - DTYPES.keys():
            raise BadInput(
                f"the adapter {self.folder.path} has matrices in {min(others)}; save it unquantized"
            )
        return found.pop() if len(found) == 1 else "F32"

    @functools.cached_property
    def _a_takes_the_outputs(self) -> bool:
        """Older PEFT took the two sides of the experts' parameter for inputs and outputs, in that order."""
        folded = [pair for pair in self.carried.pairs.values() if pair.placement.form == "folded"]
        for pair in folded:
            if (matrix := pair.placement.matrix).inputs != matrix.outputs:
                return self.folder.shapes[pair.keys[0]][-1] != matrix.inputs
        if self.model.whole.is_turned(folded[0].placement.matrix):
            return False
        if not (version := as_release(str(self.folder.config.get("peft_version")).partition("@")[0])):
            raise BadInput(
                f"the adapter {self.folder.path} needs a peft_version: PEFT's releases differ in what its "
                "square matrices for the experts mean"
            )
        return version < _PEFT_TURNS_EXPERTS

    def _folded(self, term: Term, side: str) -> torch.Tensor:
        is_turned = self._a_takes_the_outputs
        own: torch.Tensor
        if (side == "A") != is_turned:
            own = self.tensor(term.pair.keys[0]).unflatten(0, (-1, term.pair.rank))[term.expert]
        else:
            own = self.tensor(term.pair.keys[1]).unflatten(1, (term.pair.rank, -1))[..., term.expert]
        return own.T if is_turned else own

    def factor(self, term: Term, side: str) -> torch.Tensor:
        if term.pair.placement.form == "folded":
            own = self._folded(term, side)
        else:
            own = self.tensor(term.pair.keys[side == "B"])
            own = own if own.dim() == 2 else own[term.expert if len(own) > 1 else 0]
        return own if side == "A" else own[term.first_row :][: len(row_numbers(term.rows))]

    def _terms_of(self, projection: Projection, expert: int) -> list[Term]:
        every = self.terms.get(projection.matrix, {}).get(expert, ())
        return [term for term in every if len(_overlap(term.rows, projection.rows)[0])]

    def _is_shared(self, projection: Projection, term: Term) -> bool:
        key = term.pair.keys[projection.outer_side == "B"]
        return self.folder.shapes[key][:-2] == (1,) and expert_of(key) is None

    def _require_a_place(self, projections: list[Projection]) -> None:
        places = defaultdict[str, tuple[range, ...]](tuple)
        for projection in projections:
            places[projection.matrix] += projection.rows
        for path, by_expert in self.terms.items():
            for rows in {term.rows for own in by_expert.values() for term in own}:
                if not places[path] or len(_overlap(rows, places[path])[0]) < len(row_numbers(rows)):
                    raise BadInput(
                        f"the adapter {self.folder.path} changes rows of {module_name(path)} that SGLang cannot adapt"
                    )

    def plain(self, modules: Collection[str] | None = None, has_values: bool = True) -> PlainAdapter:
        """The same update. Terms that meet in one projection lie side by side along its rank.

        If `modules` are given, all others have zeros.
        """
        every = generated.projections(self.model.whole)
        terms = {
            (one, expert): own
            for one in every
            for expert in self.terms.get(one.matrix, ())
            if (own := self._terms_of(one, expert))
        }
        self._require_a_place(every)
        experts = defaultdict[str, set[int]](set)
        for one, expert in terms:
            experts[site_of(one.path)].add(expert)
        rank = max(sum(term.pair.rank for term in own) for own in terms.values())
        scales = Counter(term.scale for own in terms.values() for term in own)
        scale = scales.most_common(1)[0][0]
        shared = [
            self._is_shared(one, term) for (one, _), own in terms.items() if one.experts for term in own
        ]
        shared_outer = bool(shared) and all(shared)
        outer = {one: own for (one, _), own in terms.items()} if shared_outer else {}

        def factor(projection: Projection, side: str, expert: int) -> torch.Tensor | None:
            is_outer = projection.experts and shared_outer and side == projection.outer_side
            own = outer.get(projection, []) if is_outer else terms.get((projection, expert), [])
            joined, start = torch.zeros(projection.shape(side, rank), dtype=torch.float64), 0
            for term in own:
                span = slice(start, start := start + term.pair.rank)
                if modules is not None and module_name(term.pair.keys[1]) not in modules:
                    continue
                if side == "A":
                    joined[span] = self.factor(term, side)
                else:
                    taken, placed = _overlap(term.rows, projection.rows)
                    joined[placed, span] = self.factor(term, side)[taken].double() * (term.scale / scale)
            return joined if own else None

        return PlainAdapter(
            whole_sites((one.path for one, _ in terms), every),
            rank,
            scale,
            factor,
            lambda projection: sorted(experts[site_of(projection.path)]),
            "packed" if shared_outer else "numbered",
            shared_outer,
            # A half-precision B would round as it takes up a scale.
            self.dtype if has_values and len(scales) == 1 else "F32",
        )
