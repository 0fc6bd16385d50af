"""Against its base, a harmful change is red and a harmless one is green."""

import contextlib
import itertools
import json
import re
from pathlib import Path
from types import SimpleNamespace

import changed_trees
import ci_cases
import pytest
from changed_trees import git
from msgspec.structs import replace

from lora_conformance.cases import files
from lora_conformance.cases.recipes import AdapterRecipe, Recipe
from lora_conformance.cases.through_engine import through_engine
from lora_conformance.cases.types import Adapter, Batch, Override, Request, ServingCase
from lora_conformance.fixtures.controller import exit_code
from lora_conformance.harness import known, targets
from lora_conformance.harness.bisection.tester import telling_fault
from lora_conformance.harness.evaluate import evaluator
from lora_conformance.harness.failures import Outcome
from lora_conformance.harness.known.on_target import KnownOnTarget
from lora_conformance.harness.reports import changes
from lora_conformance.harness.search import architectures
from lora_conformance.harness.search.property import Effort, Search
from lora_conformance.harness.search.results import Fix, PropertyResult
from lora_conformance.harness.search.verdicts import Verdicts
from lora_conformance.harness.targets import base as bases

KNOWN = known.load()
PLAIN = ServingCase("layers", adapters=(Adapter(targets=("o_proj",)),), steps=(Batch(),))


def drawn(start, count):
    cases = next(cases for name, cases in ci_cases.by_property(seed=0) if name.startswith(start))
    return list(itertools.islice(cases, count))


def compared(target, base, cases, **effort):
    verdicts = Verdicts(KnownOnTarget(KNOWN, target), KnownOnTarget(KNOWN, base))
    search = Search(
        PropertyResult("a property"), verdicts, Effort(**{"reductions": 0, "findings": 1} | effort)
    )
    for case in cases:
        search.run(case)
    return search.conclude()


def code(result):
    return exit_code([result], 0)


def standings(result):
    return {(finding.standing, finding.failure.kind) for finding in result.findings if not finding.is_allowed}


@contextlib.contextmanager
def judging(root, new_names=None):
    for path in root.rglob("*.py") if new_names else ():
        old = path.read_text()
        if any(name in old for name in new_names):
            path.write_text(re.sub(rf"\b({'|'.join(new_names)})\b", lambda name: new_names[name[0]], old))
    with evaluator(targets.resolve(str(root))) as judge:
        yield judge


@pytest.fixture(scope="module")
def changed(copy_sglang, tmp_path_factory):
    root = copy_sglang(tmp_path_factory.mktemp("switched"), changed_trees.SWITCHED)
    switch = root / "sglang" / changed_trees.SWITCH
    switch.write_text("")
    with judging(root) as judge:
        yield lambda change: (switch.write_text(change), judge)[1]


def test_a_moved_seam_and_a_misspelt_backend_are_not_green(copy_sglang, tmp_path, judge):
    csgmv = replace(PLAIN, server=replace(PLAIN.server, backend="csgmv"))
    with judging(copy_sglang(tmp_path, changed_trees.SLOT_0_FOR_ALL), changed_trees.NAMES_OF_SEAMS) as target:
        backend = compared(target, judge, [PLAIN, csgmv])
        mapping = compared(target, judge, [PLAIN, *drawn("mapping/the_triton", 3)])
        layer = compared(target, judge, drawn("layers/the_whole_moe", 12))
    assert (code(backend), code(mapping), code(layer)) == (125, 125, 1)
    assert "csgmv" in backend.error
    assert "_compute_moe_lora_info" in mapping.error
    assert "kernels/checks/mapping.py" in mapping.error


def test_renamed_functions_and_a_new_field_are_green(copy_sglang, tmp_path, judge, pinned_case):
    cases = [PLAIN, *map(pinned_case, ("mixed-outer-keys", "expert-past-end", "strict-loading-kills"))]
    with judging(
        copy_sglang(tmp_path, changed_trees.NEW_BATCH_FIELD), changed_trees.HARMLESS_NAMES
    ) as target:
        result = compared(target, judge, cases)
    assert (code(result), result.counts, result.fixes) == (0, {"passed": 1, "inherited": 3}, [])
    assert [f.known for f in result.findings] == [
        "mixed-outer-keys",
        "expert-past-end",
        "strict-loading-kills",
    ]


def test_refusing_every_update_is_a_regression_and_no_fix(changed, judge):
    result = compared(changed("updates refused"), judge, drawn("updates/any_chunking", 12))
    assert (code(result), standings(result), changes.fixes([result])) == (1, {("regression", "refusal")}, [])


@pytest.mark.parametrize(
    ("change", "name"), [("updates give NaN", "update-skips-experts"), ("wrong rslora", "rslora-ignored")]
)
def test_other_wrong_values_are_not_the_known_fault(changed, judge, pinned_case, change, name):
    assert code(compared(changed(""), judge, [pinned_case(name)])) == 0
    result = compared(changed(change), judge, [pinned_case(name)])
    assert (code(result), standings(result)) == (1, {("changed", "wrong-value")})


def test_a_right_fix_of_one_of_two_faults_is_green_and_told(changed, judge, pinned_case):
    case = pinned_case("rslora-ignored")
    both = replace(case.adapters[0], alpha_pattern=(Override(case.adapters[0].targets[0], 64.0),))
    result = compared(changed("right rslora"), judge, [case, replace(case, adapters=(both,))])
    assert (code(result), changes.fixes([result])) == (0, [Fix("rslora-ignored")])
    assert [finding.known for finding in result.findings] == ["alpha-pattern-ignored"]


def test_reverting_a_fix_is_a_regression_against_the_base_that_has_it(changed, judge, pinned_case):
    result = compared(judge, changed("right rslora"), [pinned_case("rslora-ignored")])
    assert (code(result), standings(result)) == (1, {("regression", "wrong-value")})


def test_an_old_fault_in_a_case_that_only_the_target_runs_is_inherited(judge, pinned_case):
    def without_prefill_graphs(case, *rest):
        return (
            Outcome("absent", reason="no prefill graph")
            if case.server.graph_tokens
            else judge.evaluate(case, *rest)
        )

    def with_wrong_graphs(case, *rest):
        return judge.evaluate(
            replace(case, adapters=old.adapters) if case.server.graph_tokens else case, *rest
        )

    old = pinned_case("rslora-ignored")
    base, wrong = (
        SimpleNamespace(evaluate=one, target=judge.target, device="cpu")
        for one in (without_prefill_graphs, with_wrong_graphs)
    )
    in_a_graph = replace(old, server=replace(old.server, graph_tokens=8))
    sound = replace(in_a_graph, adapters=(replace(old.adapters[0], rslora=False),))
    for target, case, standing in ((judge, in_a_graph, "inherited"), (wrong, sound, "new")):
        verdicts = Verdicts(KnownOnTarget(known.NONE, target), KnownOnTarget(known.NONE, base))
        assert [diagnosis.standing for diagnosis in verdicts.assess(case).diagnoses] == [standing]


def test_a_prefill_of_more_requests_than_its_graph_takes_runs_eagerly(judge):
    crowded = replace(
        PLAIN, server=replace(PLAIN.server, graph_tokens=80), steps=(Batch((Request(0, 2),) * 33),)
    )
    assert judge.evaluate(crowded).verdict == "pass"


def test_the_base_needs_no_run_without_lora_where_it_fails_as_the_target_does(
    changed, judge, pinned_case, monkeypatch
):
    case, on_base, stock = pinned_case("pp-refusal-kills"), [], judge.observe
    monkeypatch.setattr(judge, "_controls", lambda _: pytest.fail("the base ran a control"))
    monkeypatch.setattr(judge, "observe", lambda one, *rest: on_base.append(one) or stock(one, *rest))
    verdicts = Verdicts(KnownOnTarget(KNOWN, changed("")), KnownOnTarget(KNOWN, judge))
    assert (verdicts.base.outcome(case).verdict, on_base) == ("finding", [case])


def test_the_saved_case_of_a_regression_passes_on_the_base(changed, judge):
    target = changed("down A of rank 0")
    result = compared(target, judge, drawn("slicing/every_rank_gets_its_share", 12), reductions=120)
    saved = [finding.case for finding in result.findings if finding.standing == "regression"]
    assert {judge.evaluate(case).verdict for case in saved} == {"pass"}


def test_a_case_that_also_shows_a_known_fault_still_tells_the_ends_apart(changed, judge):
    case = files.load(Path(__file__).with_name("shrunk-into-a-known-fault.json"))
    good, bad = judge.evaluate(case), changed("down A of rank 0").evaluate(case)
    assert (good.verdict, telling_fault(bad, good).signature) == ("finding", "experts.down_proj A")


def test_a_fault_of_the_merge_base_is_inherited_though_it_has_no_entry(copy_sglang, command, tmp_path):
    repository = tmp_path / "sglang"
    wrong = "\n_stock = RowParallelLinearWithLoRA.forward\n"
    wrong += "RowParallelLinearWithLoRA.forward = lambda *a, **k: (_stock(*a, **k)[0] + 1,)\n"
    copy_sglang(repository / "python", {"srt/lora/layers.py": wrong})
    git(repository, "init", "-q", "-b", "main")
    git(repository, "add", "-A")
    git(repository, "commit", "-qm", "a fault")
    with bases.of(targets.resolve(str(repository)), "main") as base:
        assert base.is_the_same is True
        assert base.floor.version == targets.PINNED
    (repository / "python/sglang/srt/lora/harmless.py").touch()
    words = ("--sglang=sglang", "--base=main", "--profile=smoke", "--no-pinned", "-k", "test_dense_layers")
    done = command("run", *words, "-n2")
    report = json.loads((tmp_path / "conformance-report/report.json").read_text())
    assert (done.returncode, report["base"]["spec"]) == (0, git(repository, "rev-parse", "main")), done.stdout
    assert {(f["standing"], f["allowed"]) for f in report["findings"]} == {("inherited", True)}
    assert "not on record, which -v and the report show" in done.stdout
    assert "WRONG VALUE" not in done.stdout
    assert "0 regressions, 0 lost features, 0 changed faults, 0 fixes" in done.stdout
    assert re.search(
        r"Passed. It allowed 0 known faults, and \d inherited faults? not on record", done.stdout
    )


def test_an_untouched_release_is_judged_by_the_record(command, tmp_path):
    (tmp_path / "empty.toml").write_text("format = 1\n")
    words = ("run", "--sglang=1.0.1", "--profile=smoke", "--no-pinned", "-k", "fallback", "-n0")
    assert command(*words, "--known=empty.toml").returncode == 1
    done = command(*words)
    assert done.returncode == 0
    assert "Passed. It allowed 1 known fault, 0 of them silent." in done.stdout


def test_a_green_headline_counts_the_silent_faults():
    result = PropertyResult("", known_faults={"rslora-ignored", "rank-pattern", "expert-past-end"})
    assert changes.allowed_line([result], KNOWN) == "It allowed 3 known faults, 2 of them silent."


def test_a_copy_of_a_release_is_the_same_as_its_base(copy_sglang, tmp_path):
    with bases.of(targets.resolve(str(copy_sglang(tmp_path))), None) as base:
        assert base.is_the_same is True
        assert base.floor is None


def test_with_no_base_what_the_pinned_release_runs_must_run(changed, judge):
    history = through_engine(PLAIN)
    verdicts = Verdicts(KnownOnTarget(KNOWN, changed("no engine")), floor=KnownOnTarget(KNOWN, judge))
    search = Search(PropertyResult("a property"), verdicts, Effort())
    assert [search.run(case).verdict for case in (PLAIN, history)] == ["pass", "absent"]
    assert code(search.conclude()) == 125
    assert "SGLang 1.0.1 runs a case" in search.result.error


@pytest.mark.parametrize(
    ("change", "signatures"),
    [
        ("", []),
        ("short embed_tokens", ["embed_tokens A"]),
        ("short lm_head", ["lm_head A"]),
        ("no buffers", ["wrapped modules"]),
    ],
)
def test_a_start_up_compares_every_wrappers_buffers(changed, change, signatures):
    # The adapter is on none of these modules, so only the comparison can tell.
    recipe = Recipe("start-up", (AdapterRecipe(names=("k_proj", "q_proj", "v_proj")),), all_targets=True)
    outcome = changed(change).once(architectures.case_of("LlamaForCausalLM", recipe))
    assert [found.signature for found in outcome.failures] == signatures
    assert outcome.effective


def test_a_base_that_cannot_be_had_is_bad_usage(one_line_error):
    status, line = one_line_error("run", "--sglang=1.0.1", "--base=nowhere")
    assert status == 2
    assert "cannot use --base 'nowhere'" in line
