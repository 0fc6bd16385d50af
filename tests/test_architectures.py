"""Models that are derived from a config, and the list of them that a target gives."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lora_conformance.cases import files, launches
from lora_conformance.cases.recipes import AdapterRecipe, Recipe
from lora_conformance.harness import change, evaluate, known, targets
from lora_conformance.harness.evaluate import evaluator
from lora_conformance.harness.search import architectures
from lora_conformance.harness.targets.base import Base
from lora_conformance.models.derived import configs

PLAIN = Recipe(adapters=(AdapterRecipe("usual-and-vocabulary"),))
# Loses the adapter on one module of one model, and changes nothing else.
SKIPS_O_PROJ = """
Olmo2ForCausalLM.should_apply_lora = lambda self, name: not name.endswith("o_proj")
"""


@pytest.mark.parametrize("name", ["Qwen2ForCausalLM", "MixtralForCausalLM", "Gemma3ForCausalLM"])
def test_a_twin_keeps_counts_and_ties(name, tmp_path):
    case, whole = architectures.case_of(name, PLAIN), configs.default(name)
    kept = ("num_attention_heads", "num_key_value_heads", "num_local_experts", "tie_word_embeddings")
    twin = launches.text_config(case)
    assert [twin.get(key) for key in kept] == [whole.get(key) for key in kept]
    assert twin["hidden_size"] < whole["hidden_size"] / 8
    assert set(twin.get("layer_types") or ()) == set(whole.get("layer_types") or ())
    (tmp_path / "case.json").write_bytes(files.dumps(case))
    assert files.load(tmp_path / "case.json") == case


def test_a_changed_model_comes_first_and_its_lost_module_is_named(
    copy_sglang, pinned_release, tmp_path, judge
):
    tree = copy_sglang(tmp_path, {"srt/models/olmo2.py": SKIPS_O_PROJ})
    changed_models = change.of(tree, Base(pinned_release, differing=("srt/models/olmo2.py",))).models(tree)
    case = architectures.case_of(
        *next(architectures.pairs(itertools.repeat(PLAIN), tree, changed_models, "0"))
    )
    assert (launches.architecture(case), judge.evaluate(case).verdict) == ("Olmo2ForCausalLM", "pass")
    with evaluator(targets.resolve(str(tree))) as changed:
        (found,) = changed.evaluate(case).failures
    assert (found.kind, found.parts) == ("dropped-weights", ("self_attn.o_proj",))


@pytest.mark.parametrize("check", ["start-up", "architecture"])
def test_sglang_is_not_blamed_for_the_indexer_that_a_stand_in_leaves_out(judge, check):
    recipe = Recipe(check, (AdapterRecipe(names=("weights_proj", "o_proj")),))
    outcome = judge.evaluate(architectures.case_of("DeepseekV32ForCausalLM", recipe))
    assert outcome.verdict == "absent"
    assert "indexer" in outcome.reason


def test_lora_is_not_blamed_for_a_base_model_that_is_wrong_by_little(judge):
    # SGLang gives this twin another RoPE base than transformers does. bfloat16's bound all but hides that.
    adapters = (AdapterRecipe(rank=2), AdapterRecipe(names=("down_proj",)))
    case = architectures.case_of("Exaone4ForCausalLM", Recipe(adapters=adapters, dtype="bfloat16", seed=5))
    outcome = judge.evaluate(case)
    assert outcome.verdict == "absent"
    assert "nearly as far" in outcome.reason


def test_threads_can_judge_a_model_with_tied_embeddings(judge):
    case = architectures.case_of("Gemma2ForCausalLM", Recipe())
    seen = judge.observe(case)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: evaluate.judge(case, seen).verdict, range(8))) == {"pass"}


def test_a_new_model_in_the_target_is_listed(tmp_path):
    (tmp_path / "sglang/srt/models").mkdir(parents=True)
    (tmp_path / "sglang/srt/models/smol.py").write_text(
        "EntryClass = [SmolLM3ForCausalLM, NobodyKnowsThis]\n"
    )
    assert architectures.registered(tmp_path) == ["SmolLM3ForCausalLM"]


def test_the_manual_has_every_architecture_and_no_unnamed_finding(pinned_release):
    manual = (Path(__file__).parents[1] / "docs/models.md").read_text()
    assert set(architectures.registered(pinned_release.root)) <= set(re.findall(r"\w+", manual))
    rows = "".join(line for line in manual.splitlines() if line.startswith("|"))
    assert "**" not in rows
    assert set(re.findall(r"`([\w-]+)`", rows)) <= {entry.id for entry in known.load().entries}
