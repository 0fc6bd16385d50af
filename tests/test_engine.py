"""The engine replays exactly, leaves nothing behind, and each claim about it can fail."""

import itertools
import threading
import time
from pathlib import Path

import ci_cases
import psutil
import pytest
from msgspec.structs import replace

from lora_conformance.cases import events, files, smaller
from lora_conformance.cases.inputs import BadInput
from lora_conformance.cases.through_engine import through_engine
from lora_conformance.cases.types import (
    Abort,
    Adapter,
    Engine,
    EngineCase,
    EveryRoute,
    Generate,
    Memory,
    Prompt,
    Server,
    ServingCase,
    TimedLoad,
    TimedUnload,
    Timing,
)
from lora_conformance.cases.validity import problem
from lora_conformance.harness import known
from lora_conformance.harness.evaluate import Evaluator
from lora_conformance.harness.workers.launcher import fork_server
from lora_conformance.harness.workers.messages import Hello

ADAPTER = Adapter(targets=("q_proj", "k_proj", "v_proj"))
PLAIN = EngineCase(
    server=Server("float32", "torch_native"),
    adapters=(ADAPTER, ADAPTER),
    steps=(Generate((Prompt(0, 9), Prompt(1, 9)), 2),),
    tier="real",
)
# Runs in the worker. A case's seed says which fault its engine has.
FAULTS = """
import os, time
from multiprocessing.process import BaseProcess
from lora_conformance.kernels.checks import RUNS
from lora_conformance.kernels.drivers.engine import histories, host
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.lora.lora_registry import LoRARegistry
from sglang.srt.managers.schedule_batch import ScheduleBatch

def swapped(stock):
    async def acquire(self, names):
        ids = await stock(self, names)
        return ids[::-1] if isinstance(ids, list) else ids
    return acquire

async def nothing(*_):
    pass

def breaks_for(is_hit):
    return lambda stock: lambda batch: stock(None if is_hit(batch) else batch)

def lists_none(stock):
    def result(*args, **kwargs):
        answer = stock(*args, **kwargs)
        answer.loaded_adapters = {}
        return answer
    return result

def dies_late(stock):
    def unload(*args, **kwargs):
        if __import__("torch").distributed.get_rank():
            sum(range(20_000_000))
            os.kill(os.getpid(), 11)
        return stock(*args, **kwargs)
    return unload

late_parents = []

def wait_for_the_parents_death():
    while os.getppid() in late_parents:
        time.sleep(0.01)

os.register_at_fork(after_in_child=wait_for_the_parents_death)

def fails_before_the_detokenizer_runs(stock):
    def start(process):
        if "detokenizer" in process._target.__name__:
            late_parents.append(os.getpid())
            stock(process)
            raise OSError("out of ports")
        stock(process)
    return start

FAULTS = {
    1: (LoRARegistry, "acquire", swapped),
    2: (ScheduleBatch, "prepare_for_decode", breaks_for(lambda batch: batch.reqs[0].lora_id)),
    3: (LoRARegistry, "release", lambda _: nothing),
    4: (LoRAManager, "create_lora_update_result", lists_none),
    5: (ScheduleBatch, "prepare_for_decode", breaks_for(lambda _: True)),
    6: (RMSNorm, "__init__", lambda stock: lambda self, size, eps, **k: stock(self, size, 1.0, **k)),
    7: (LoRAManager, "prepare_lora_batch", lambda _: lambda *_: os.kill(os.getpid(), 11)),
    8: (LoRAManager, "prepare_lora_batch", lambda _: lambda *_: time.sleep(60)),
    10: (LoRAManager, "unload_lora_adapter", dies_late),
    11: (BaseProcess, "start", fails_before_the_detokenizer_runs),
}

def add_routes():
    import pydantic
    from sglang.srt.entrypoints import http_server
    from sglang.srt.managers.io_struct import GenerateReqInput

    async def new(body: pydantic.create_model("New", model=(str, ...), prompt=(str, ...))):
        request = GenerateReqInput(input_ids=[1, 2], sampling_params={"max_new_tokens": 1})
        return await anext(http_server._global_state.tokenizer_manager.generate_request(request))

    async def odd(body: pydantic.create_model("Odd", model=(str, ...), riddle=(dict[str, int], ...))):
        pass

    http_server.app.post("/new")(new)
    http_server.app.post("/odd")(odd)

def play(case, *rest):
    if case.seed == 12:
        add_routes()
    if case.seed == 9:
        __import__("sys").modules["uvicorn"] = None
    if case.seed in FAULTS:
        owner, name, wrap = FAULTS[case.seed]
        setattr(owner, name, wrap(getattr(owner, name)))
    histories.play(case, *rest)

RUNS["history"] = lambda *given: host.observe(play, *given)
"""


@pytest.fixture(scope="module")
def faulty(pinned_release, tmp_path_factory):
    prelude = tmp_path_factory.mktemp("faults") / "faults.py"
    # What run_path has run loses its globals.
    prelude.write_text(f"exec({FAULTS!r}, dict(__name__='faults'))")
    with fork_server(pinned_release.root, "cpu") as home:
        judge = Evaluator(pinned_release, "cpu", home, hello=Hello(prelude=(str(prelude),)))
        judge.home = home
        yield judge
        judge.close()


@pytest.mark.parametrize(
    ("fault", "keys"),
    [
        (0, []),
        (1, [("wrong-value", "logprobs")] * 2),
        (2, [("crash", "AttributeError in prepare_for_decode")]),
        (3, [("hang", "unload never returns")]),
        (4, [("wrong-state", "loaded adapters")]),
        (7, [("crash", "died")]),
    ],
)
def test_each_claim_can_fail(faulty, fault, keys):
    outcome = faulty.evaluate(replace(PLAIN, seed=fault))
    assert ([found.key for found in outcome.failures], outcome.reason) == (keys, "")


@pytest.mark.parametrize(("fault", "verdict"), [(5, "absent"), (6, "error")])
def test_what_fails_without_lora_too_is_no_finding(faulty, fault, verdict):
    outcome = faulty.evaluate(replace(PLAIN, seed=fault))
    assert outcome.verdict == verdict
    assert "without LoRA too" in outcome.reason


def test_a_pipeline_that_runs_out_of_kv_memory_is_not_loras_fault(faulty):
    """It has room only if all three prompts share their prefix, which those of two adapters cannot."""
    case = replace(
        PLAIN,
        model=replace(PLAIN.model, layers=PLAIN.model.layers * 2),
        engine=Engine(pp=2, prefill_chunk=8, kv_tokens=36, most_running=3),
        steps=(Generate((Prompt(0, 3), Prompt(0, 14), Prompt(1, 8)), 6),),
    )
    outcome = faulty.evaluate(case)
    assert outcome.verdict == "absent"
    assert "Out of memory" in outcome.reason


def test_without_lora_only_prompts_of_one_adapter_share_a_prefix():
    prompts = tuple(Prompt(adapter) for adapter in (0, 0, *range(1, 20)))
    plain = events.without_lora(replace(PLAIN, steps=(Generate(prompts),)))
    openings = [events.token_ids(plain, prompt)[0] for prompt in plain.steps[0].prompts]
    assert (openings[0], len(set(openings))) == (openings[1], 20)


def test_the_http_server_is_absent_without_its_packages(faulty):
    outcome = faulty.evaluate(replace(PLAIN, seed=9, engine=Engine(http_workers=1)))
    assert outcome.verdict == "absent"
    assert 'pip install ".[http]"' in outcome.reason


def test_a_new_route_is_tested_or_named(faulty):
    case = replace(PLAIN, seed=12, steps=(EveryRoute(0, "suffix"),), engine=Engine(http_workers=1))
    outcome = faulty.evaluate(case)
    assert "/new serves another for model:adapter" in {found.signature for found in outcome.failures}
    assert {"/new", "/odd"} & (outcome.routes - outcome.tested_routes) == {"/odd"}


def test_the_history_in_the_manual_kills_the_server(faulty, tmp_path):
    manual = (Path(__file__).parents[1] / "docs/engine.md").read_text()
    (tmp_path / "case.json").write_text(manual.split("```json")[1].split("```")[0])
    case = files.load(tmp_path / "case.json")
    (found,) = faulty.evaluate(case).failures
    assert known.load().entry("batch-races-unload").covers(case, found)


def processes_of(judge):
    def is_its(process):
        return str(judge.home) in (process.info["cmdline"] or ()) and process.info["status"] != "zombie"

    return set(filter(is_its, psutil.process_iter(["cmdline", "status"])))


def files_of(judge):
    return {*judge.home.glob("e*"), *Path("/dev/shm").glob("sglang_*"), *Path("/dev/shm").glob("multi_tok*")}


@pytest.mark.parametrize("case", [replace(PLAIN, seed=7), replace(PLAIN, engine=Engine(http_workers=2))])
def test_an_engine_leaves_nothing_behind(faulty, case):
    faulty.observe(PLAIN)
    before = processes_of(faulty), files_of(faulty)
    assert faulty.observe(case).calls
    assert (processes_of(faulty), files_of(faulty)) == before


def test_a_process_that_first_runs_after_its_engine_has_failed_is_no_hang(faulty):
    assert "out of ports" in faulty.observe(replace(PLAIN, seed=11)).stop.message


def test_an_engine_dies_with_its_worker(faulty):
    faulty.observe(PLAIN)
    before, started = processes_of(faulty), set()

    def kill_the_worker():
        deadline = time.monotonic() + 30
        while not list(faulty.home.glob("e*/started")) and time.monotonic() < deadline:
            time.sleep(0.05)
        started.update(processes_of(faulty) - before)
        (worker,) = {process.parent() for process in started} & before
        worker.kill()

    threading.Thread(target=kill_the_worker).start()
    assert faulty.observe(replace(PLAIN, seed=8)).stop.kind == "error"
    psutil.wait_procs(started, timeout=1)
    assert (len(started), processes_of(faulty) & started) == (3, set())


def test_a_later_stage_dies_at_the_step_that_kills_it(faulty):
    steps = (TimedUnload(0), Generate((Prompt(1, 9),), 2, after=Timing(1)))
    model = replace(PLAIN.model, layers=PLAIN.model.layers[:1] * 2)
    stop = faulty.observe(replace(PLAIN, seed=10, model=model, engine=Engine(pp=2), steps=steps)).stop
    assert (stop.kind, stop.step) == ("crash", 0)


def test_a_history_replays_bit_for_bit(faulty):
    drawn = (cases for name, cases in ci_cases.by_property(0, scale=0.1) if name.startswith("engine/"))
    for case in (replace(next(iter(cases)), seed=0) for cases in itertools.islice(drawn, 3)):
        first, second = faulty.observe(case), faulty.observe(case)
        assert [(c.started, c.ended, c.replies) for c in first.calls.values()] == [
            (c.started, c.ended, c.replies) for c in second.calls.values()
        ]
        assert any(call.replies for call in first.calls.values())


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("rslora-ignored", "wrong-value"),
        ("strict-loading-kills", "crash"),
        ("update-skips-experts", "wrong-value"),
    ],
)
def test_a_finding_of_the_layers_shows_through_the_engine(faulty, pinned_case, name, kind):
    case = replace(through_engine(pinned_case(name)), seed=0)
    (found,) = faulty.evaluate(case).failures
    assert found.kind == kind
    assert known.load().entry(name).resembles(case, found) is True


@pytest.mark.parametrize(
    ("name", "reason"), [("foreign-token-sentinel", "no model"), ("torch-graph-rank", "graphs")]
)
def test_a_case_that_the_engine_cannot_run_is_told_why(pinned_case, name, reason):
    with pytest.raises(BadInput, match=reason):
        through_engine(pinned_case(name))


def test_a_history_shrinks_to_the_calls_that_matter():
    noise = (Generate((Prompt(0), Prompt(None)), 4, after=Timing(2)), Abort(), TimedLoad(0))
    steps = (*noise, Generate((Prompt(1, 9), Prompt(0)), 3, 2), TimedUnload(1, Timing(0)), *noise)
    case = replace(PLAIN, steps=steps, engine=Engine(prefill_chunk=4, drainer=True))

    def races(case):
        return any(
            isinstance(first, Generate)
            and first.samples > 1
            and second == TimedUnload(first.prompts[0].adapter, Timing(0))
            for first, second in itertools.pairwise(case.steps)
        )

    small = smaller.reduce(case, races, 120)
    assert (small.steps, small.engine) == ((Generate(samples=2), TimedUnload(0, Timing(0))), Engine())


def test_a_saved_history_keeps_its_tokens(tmp_path):
    (tmp_path / "case.json").write_bytes(files.dumps(PLAIN))
    case = files.load(tmp_path / "case.json")
    assert (case, events.token_ids(case, Prompt(0, 4))) == (PLAIN, [16, 12, 53, 59])


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (ServingCase("history", adapters=(ADAPTER,)), "of the type engine"),
        (replace(PLAIN, check="layers"), "of the type serving"),
        (replace(PLAIN, steps=(TimedLoad(2),)), "not there"),
        (replace(PLAIN, steps=(EveryRoute(),)), "need the HTTP server"),
        (replace(PLAIN, steps=(Memory(), Generate(), Memory("resume"))), "while memory is released"),
        (replace(PLAIN, steps=(Memory(),)), "ends with all memory resumed"),
        (replace(PLAIN, steps=(Generate(samples=2, in_session=True),)), "one plain prompt"),
        (replace(PLAIN, engine=Engine(role="embeds")), "asked over HTTP"),
        (replace(PLAIN, steps=(Generate(()),)), "needs a prompt"),
        (replace(PLAIN, engine=Engine(host_slots=1)), "too few slots"),
        (replace(PLAIN, engine=Engine(pp=2)), "needs a layer"),
    ],
)
def test_an_invalid_history_is_told_why(case, reason):
    assert reason in problem(case)
