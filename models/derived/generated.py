"""Adapters for any model: the config and the tensors' shapes that PEFT saves for some of its modules."""

import re
from collections.abc import Collection, Iterator

from ..family import Config
from ..keys import is_elsewhere, layer_of
from ..projections import JOINED, OF_A_MIXER, PREFIX, Projection
from . import settings
from .anatomy import Anatomy, Matrix
from .matching import FUSED, Matcher, Shape

ATTENTION = re.compile(
    r"([qkvo]|qkv|out|q_[ab]|kv_b)_proj|kv_a_proj_with_mqa|query_key_value|dense|c_attn|in_proj(_qkvz?|_z)?"
)
MLP = re.compile(
    r"(gate|up|down|gate_up|c)_proj|w[123]|fc[12]|fc_(in|out)|c_fc|dense_4?h_to_4?h|(in|out)put_linear"
)
VOCABULARY = re.compile(r"lm_head|embed_(tokens|in|out)|(word_)?embeddings|wte")
LARGEST_RANK = 1024


def _name(matrix: Matrix) -> str:
    return matrix.path.rpartition(".")[2]


def _adaptable(anatomy: Anatomy) -> list[Matrix]:
    """A router that is a bare parameter has no name that PEFT's `target_modules` could list."""
    return [m for m in anatomy.matrices.values() if not is_elsewhere(m.path) and _name(m) != "weight"]


def _parts(bank: Matrix) -> list[tuple[str, int]]:
    """The name and the outputs of each of one expert's modules."""
    if _name(bank) == "gate_up_proj" and not bank.interleaves:
        return [("gate_proj", bank.outputs // 2), ("up_proj", bank.outputs // 2)]
    return [(_name(bank), bank.outputs)]


def names_in(anatomy: Anatomy) -> list[str]:
    """The last names of the language model's modules, the experts' included."""
    matrices = _adaptable(anatomy)
    return sorted({name for m in matrices for name, _ in (_parts(m) if m.experts else [(_name(m), 0)])})


def _as_sglang_names(matrix: Matrix) -> list[str]:
    name = _name(matrix)
    if matrix.path.endswith(".mixer.in_proj"):
        return list(OF_A_MIXER)
    if matrix.experts:
        # It takes an ungated expert's first matrix only under the gate's name.
        return ["gate_proj"] if name == "up_proj" else [part for part, _ in _parts(matrix)]
    if matrix.is_table and name in ("embeddings", "word_embeddings"):
        return ["embed_tokens"]
    return list(JOINED["in_proj_qkvz"][:3]) if name == "in_proj_qkv" else [name]


def projections(anatomy: Anatomy) -> list[Projection]:
    matcher, found = Matcher(anatomy, {}), []
    for matrix in _adaptable(anatomy):
        parent = matrix.path.rpartition(".")[0]
        for path in (f"{parent}.{name}".lstrip(".") for name in _as_sglang_names(matrix)):
            if (placed := matcher.place(path, (), ())) and placed.matrix == matrix:
                rows = tuple(rows for _, rows in placed.pieces)
                found.append(
                    Projection(path, matrix.inputs, matrix.path, rows, matrix.experts, matrix.is_table)
                )
    return found


def named_by(targets: Collection[str], names: Collection[str]) -> list[str]:
    """The model's names that SGLang's target modules cover. A fused layer and its parts go together."""
    covered = set(targets)
    for whole, parts in FUSED.items():
        if covered & {whole, *parts} and whole != "in_proj_qkvz":
            covered |= {whole, *parts}
    return [name for name in names if name in covered]


def turned_down_by_peft(anatomy: Anatomy) -> set[str]:
    """In a model with state-space layers, transformers' kernels would pass an adapter on these by."""
    return {"out_proj"} if any(name.endswith(".D") for name in anatomy.shapes) else set()


def _numbered(anatomy: Anatomy, names: Collection[str], rank: int) -> Iterator[tuple[str, Shape]]:
    for bank in (matrix for matrix in _adaptable(anatomy) if matrix.experts):
        for name, outputs in (part for part in _parts(bank) if part[0] in names):
            for expert in range(bank.experts):
                module = f"{PREFIX}{bank.path.rpartition('.')[0]}.{expert}.{name}"
                yield f"{module}.lora_A.weight", (rank, bank.inputs)
                yield f"{module}.lora_B.weight", (outputs, rank)


def _shared_outer(anatomy: Anatomy, names: Collection[str], rank: int) -> Iterator[tuple[str, Shape]]:
    """All experts have one matrix on the side that faces the model's hidden states."""
    for bank in (matrix for matrix in _adaptable(anatomy) if matrix.experts):
        for name, outputs in (part for part in _parts(bank) if part[0] in names):
            module = f"{PREFIX}{bank.path.rpartition('.')[0]}.{name}"
            yield f"{module}.lora_A.weight", (bank.experts if name == "down_proj" else 1, rank, bank.inputs)
            yield f"{module}.lora_B.weight", (1 if name == "down_proj" else bank.experts, outputs, rank)


def adapter(
    anatomy: Anatomy, names: Collection[str], experts: str, asked: Config
) -> tuple[Config, dict[str, Shape]]:
    """`asked` has further arguments of PEFT's LoraConfig. `experts` is a form that a recipe names."""
    matrices = _adaptable(anatomy)
    paths = [m.path for m in matrices if not m.experts and _name(m) in names]
    banks = [m for m in matrices if m.experts and any(name in names for name, _ in _parts(m))]
    folded = sorted({f"experts.{_name(bank)}" for bank in banks}) if experts == "peft" else []
    config, shapes = {"peft_type": "LORA"} | asked, dict[str, Shape]()
    if paths or folded:
        # Whole paths, since PEFT would also take a last name for the experts and the towers.
        own = {
            name: value for name, value in asked.items() if name in ("r", "lora_alpha", "bias", "lora_bias")
        }
        chosen = {
            "target_modules": "|".join(map(re.escape, paths)) or [],
            "target_parameters": folded or None,
        }
        written, shapes = settings.written_by_peft(anatomy, own | chosen)
        config = written | config
    if form := {"numbered": _numbered, "shared-outer": _shared_outer}.get(experts):
        shapes |= dict(form(anatomy, names, asked["r"]))
    if layers := asked.get("layers_to_transform"):
        shapes = {key: s for key, s in shapes.items() if not (at := layer_of(key)) or at.number in layers}
    listed = {key.partition(".lora_")[0].rpartition(".")[2] for key in shapes} & set(names)
    return config | {"target_modules": sorted(listed)}, shapes
