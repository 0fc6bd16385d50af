"""Prints the tables of docs/models.md: what each architecture does with an adapter on each kind of module."""

import argparse
import re

from lora_conformance.cases.recipes import AdapterRecipe, Recipe
from lora_conformance.harness import known, targets
from lora_conformance.harness.errors import one_line
from lora_conformance.harness.evaluate import evaluator
from lora_conformance.harness.known.on_target import KnownOnTarget
from lora_conformance.harness.search import architectures
from lora_conformance.harness.search.verdicts import Verdicts
from lora_conformance.models.derived import generated
from lora_conformance.models.published import CannotBuild

COLUMNS = ("Attention", "Recurrent", "MLPs and experts", "Embeddings", "LM head")
HEADS = ("lm_head", "embed_out")


def by_column(names: list[str]) -> list[list[str]]:
    has_recurrent = any(name.startswith("in_proj") for name in names)
    mixers = list(filter(generated.ATTENTION.fullmatch, names))
    recurrent = [name for name in mixers if has_recurrent and name.startswith(("in_proj", "out_proj"))]
    vocabulary = list(filter(generated.VOCABULARY.fullmatch, names))
    return [
        [name for name in mixers if name not in recurrent],
        recurrent,
        list(filter(generated.MLP.fullmatch, names)),
        [name for name in vocabulary if name not in HEADS],
        [name for name in vocabulary if name in HEADS],
    ]


def answer(verdicts: Verdicts, architecture: str, names: list[str]) -> str:
    """Raises CannotBuild if the model cannot be tested without LoRA either."""
    # torch_native is the quickest, and has a fault of its own at the LM head.
    backend = "triton" if {*names} <= {*HEADS} else "torch_native"
    case = architectures.case_of(
        architecture, Recipe(adapters=(AdapterRecipe(names=(*names,)),), backend=backend)
    )
    assessed = verdicts.assess(case)
    if assessed.outcome.verdict in ("absent", "error"):
        raise CannotBuild(assessed.outcome.reason)
    found = {f"`{name}`" for seen in assessed.diagnoses for name in seen.ids}
    found |= {f"**{seen.failure.kind}**" for seen in assessed.diagnoses if not seen.ids}
    return ", ".join(sorted(found)) or {"pass": "works", "refused": "refused"}[assessed.outcome.verdict]


def row(verdicts: Verdicts, architecture: str) -> list[str]:
    columns = by_column(architectures.module_names(architecture))
    if answer(verdicts, architecture, [name for names in columns for name in names]) == "works":
        return ["works" if names else "-" for names in columns]
    return [answer(verdicts, architecture, names) if names else "-" for names in columns]


def short(reason: CannotBuild) -> str:
    text = one_line(reason)
    if "wrong-value" in text:
        return "The base model's logprobs differ from transformers'"
    if "does not fill" in text:
        return "SGLang's model has weights that transformers' checkpoint lacks"
    if text.startswith("transformers"):
        return "transformers cannot build or run a twin from its default config"
    error = re.search(r"\w+Error", text)
    return "The engine cannot run the twin on a CPU, even without LoRA" + (f" ({error[0]})" if error else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sglang")
    target, untested = targets.resolve(parser.parse_args().sglang), dict[str, list[str]]()
    print("| Architecture |", " | ".join(COLUMNS), "|\n|---|" + "---|" * len(COLUMNS))
    with evaluator(target) as judge:
        verdicts = Verdicts(KnownOnTarget(known.load(), judge))
        for architecture in architectures.registered(target.root):
            try:
                print(f"| {architecture} |", " | ".join(row(verdicts, architecture)), "|", flush=True)
            except CannotBuild as reason:
                untested.setdefault(short(reason), []).append(architecture)
    print("\n| Why it cannot be tested | Architectures |\n|---|---|")
    for why, names in sorted(untested.items()):
        print(f"| {why} | {', '.join(names)} |")


if __name__ == "__main__":
    main()
