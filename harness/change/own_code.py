"""LoRA's own code: a file, class or function with LoRA in its name, and the methods that it calls on a model."""

import functools
import re
from pathlib import Path

from ...cases.lora_code import names_lora
from ...models import served

_ON_A_MODEL = re.compile(r'base_model\.(\w+)|attr\(\s*(?:self\.)?(?:base_)?model,\s*"(\w+)"')


@functools.cache
def methods_called_on_models(root: Path) -> frozenset[str]:
    sources = (path.read_text(errors="replace") for path in (root / "sglang/srt/lora").rglob("*.py"))
    return frozenset("".join(names) for source in sources for names in _ON_A_MODEL.findall(source))


def is_own(root: Path, file: str, function: str) -> bool:
    is_called_on_a_model = function.rpartition(".")[2] in methods_called_on_models(root)
    return names_lora(f"{file} {function}") or (file.startswith(served.FOLDER) and is_called_on_a_model)


def may_have_own_code(root: Path, file: str) -> bool:
    """Spares parsing the file."""
    names = re.findall(r"(?:def|class) (\w+)", (root / "sglang" / file).read_text(errors="replace"))
    return any(is_own(root, file, name) for name in names)
