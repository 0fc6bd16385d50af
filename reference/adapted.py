"""A case's model as transformers builds it, with an adapter as PEFT applies it.

The file says which modules are adapted, and the config says how. Forms that PEFT lacks are merged into the weights.
"""

import re
from collections import defaultdict
from typing import Any

import torch
import transformers
from peft.tuners.lora import LoraLayer

from ..cases import launches
from ..cases.types import ArchitectureCase
from ..models.derived import anatomy, configs, settings
from ..models.derived.matching import Matcher, Placement
from ..models.family import Config
from ..models.keys import expert_of, for_any_expert, is_elsewhere, pairs_among
from ..models.published import CannotBuild

# Subtracting the second from the first takes a module's update out again.
Update = tuple[torch.Tensor, torch.Tensor]
# These only choose what is adapted, or add tensors that are no LoRA matrices.
_CHOICES = (
    *("exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "megatron_config"),
    *("trainable_token_indices", "ensure_weight_tying", "lora_dropout", "base_model_name_or_path"),
)


def base_model(case: ArchitectureCase) -> Any:
    config = launches.parsed(case.config)
    state = {key: torch.tensor(values) for key, values in launches.values_of(case.seed, case.checkpoint)}
    transformers.utils.logging.disable_progress_bar()
    with configs.asking_transformers("load the twin"):
        model, loading = configs.model_class(launches.architecture(case)).from_pretrained(
            None,
            config=configs.as_object(config),
            state_dict=state,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
        )
    if missing := sorted(key for key in loading["missing_keys"] if case.image or not is_elsewhere(key)):
        raise CannotBuild(f"transformers finds no {missing[0]} in the twin's checkpoint")
    return model.eval()


class Adapted:
    def __init__(self, case: ArchitectureCase, index: int | None) -> None:
        self.model = self.plain = base_model(case)
        # By the module as the adapter's keys name it, for any expert.
        self.updates: dict[str, list[Update]] = defaultdict(list)
        if index is None:
            return
        self._config = launches.parsed(case.adapters[index].config)
        strays = {stray.key for stray in launches.strays(case.adapters[index])}
        tensors = {key: values for key, values in launches.adapter_values(case, index).items() if values.size}
        matcher = Matcher(anatomy.of(launches.parsed(case.config)), self._config)
        found = []
        for module, keys in pairs_among(
            key for key in tensors if for_any_expert(key) not in strays and key not in strays
        ).items():
            a, b = (torch.tensor(tensors[str(key)]) for key in keys)
            if placement := matcher.place(module, tuple(a.shape), tuple(b.shape)):
                found.append((module, placement, a, b))
        with configs.asking_transformers("apply the adapter through PEFT"), torch.no_grad():
            self._through_peft([one for one in found if one[1].form in ("whole", "folded")])
            for module, placement, a, b in found:
                if placement.form not in ("whole", "folded"):
                    self._merge(module, placement, a, b)

    def _peft_config(self, paths: list[str]) -> Config:
        parameters = dict(self.plain.named_parameters())
        modules = "|".join(re.escape(path) for path in paths if path not in parameters)
        return {name: value for name, value in self._config.items() if name not in _CHOICES} | {
            "target_modules": modules or [],
            "target_parameters": [path for path in paths if path in parameters] or None,
            "task_type": "CAUSAL_LM" if self._config.get("alora_invocation_tokens") else None,
        }

    def _through_peft(self, found: list[tuple[str, Placement, torch.Tensor, torch.Tensor]]) -> None:
        if not found:
            return
        torch.manual_seed(0)
        config = self._peft_config([placement.matrix.path for _, placement, _, _ in found])
        self.model = settings.adapted(self.plain, config).eval()
        layers = {
            ".".join(
                filter(None, (name.replace(".base_layer", ""), getattr(layer, "parameter_name", "")))
            ): layer
            for name, layer in self.plain.named_modules()
            if isinstance(layer, LoraLayer)
        }
        for module, placement, a, b in found:
            layer = layers[placement.matrix.path]
            if placement.matrix.is_table:
                own_a, own_b = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
            else:
                own_a, own_b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
            own_a.copy_(a)
            own_b.copy_(b)
            self.updates[module].append((own_b.data, b))

    def _weight(self, path: str) -> torch.Tensor:
        """The base weight, with a row for each output."""
        owner, _, name = path.rpartition(".")
        parent = self.plain.get_submodule(owner)
        parent = parent.get_base_layer() if isinstance(parent, LoraLayer) else parent
        found = getattr(parent, name)
        if isinstance(found, torch.nn.Module):
            return found.weight.data  # type: ignore[return-value]
        weight: torch.Tensor = found.data
        return weight.mT if anatomy.is_transposed(parent) else weight

    def _merge(self, module: str, placement: Placement, a: torch.Tensor, b: torch.Tensor) -> None:
        delta = settings.scale(self._config, settings.path_for_patterns(module, placement)) * b @ a
        sizes = [len(rows) for _, rows in placement.pieces]
        for (matrix, rows), piece in zip(placement.pieces, delta.split(sizes, dim=-2), strict=True):
            weight = self._weight(matrix.path)[..., rows.start : rows.stop : rows.step, :]
            if placement.form == "numbered":
                weight, piece = weight[expert_of(module)], piece.reshape(piece.shape[-2:])
            weight += piece
            self.updates[for_any_expert(module)].append((weight, piece))
