"""Finds SGLang's module for each site."""

from typing import Any

from ....models.sites import Site
from ...bridge.features import SetUpError


class ModuleFinder:
    """Build it after LoRA has wrapped the layers."""

    def __init__(self, model: Any) -> None:
        self._by_name = dict(model.named_modules())

    def _named(self, layer: int | None, last: str) -> Any:
        inside = "" if layer is None else f"layers.{layer}."
        names = [name for name in self._by_name if name.rpartition(".")[2] == last and inside in name]
        if len(names) != 1:
            raise SetUpError(f"expected one {last} in layer {layer}, found {names}")
        return self._by_name[names[0]]

    def at(self, site: Site) -> Any:
        return self._named(site.layer, "experts" if site.experts else site.module)

    def attention_at(self, site: Site) -> Any:
        return self._named(site.layer, "self_attn")

    def router_at(self, site: Site) -> Any:
        return self._named(site.layer, "topk")
