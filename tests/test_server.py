"""`run --server` against SGLang's real server: each law fails on its fault, and the server is left as it was."""

import functools
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time

import pytest
from real_servers import KEY
from reports_of_check import report_in
from test_repair import saved_by_peft

from lora_conformance.cases.types import ServerCase
from lora_conformance.conformance import test_server as laws
from lora_conformance.fixtures.conforms import Conforms
from lora_conformance.harness import known
from lora_conformance.harness.search.results import PropertyResult
from lora_conformance.harness.server import search
from lora_conformance.harness.server.options import ServerOptions
from lora_conformance.models.keys import module_name
from lora_conformance.models.projections import site_of
from lora_conformance.strategies import space

EFFECT = laws.test_each_module_expert_and_kv_head_has_an_effect
ZERO = laws.test_a_product_of_zero_acts_like_the_base_model
FORMS = laws.test_two_forms_of_one_update_agree
NEIGHBOURS = laws.test_a_request_does_not_depend_on_its_neighbours_adapters
DECODE = laws.test_decode_agrees_with_prefill
RELOAD = laws.test_a_reload_or_an_eviction_changes_nothing


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.setenv("LORA_CONFORMANCE_API_KEY", KEY)


@pytest.fixture
def judge_of(real_server):
    with search.connected(ServerOptions(real_server.url), known.load(), 3000) as judge:
        space.use(space.Space(server=judge.server.traits))
        yield judge
    space.use(space.Space())
    assert real_server.adapters() == []


def searched(judge, law, count=None):
    conforms, result = Conforms(), PropertyResult(f"server/{law.__name__}")
    count = count or next(mark.args[0] for mark in law.pytestmark if mark.name == "cases")
    drawn = conforms.drawn_by(functools.partial(law, conforms=conforms), result.name, 0, count)
    search.ServerSearch(judge, time.monotonic() + 3600, lambda _: None).run(result, drawn, 0)
    return result


@pytest.mark.parametrize(
    ("fault", "law", "signature", "module"),
    [
        ("drops a KV head's V", EFFECT, "no effect", "self_attn.qkv_proj"),
        ("drops an expert", EFFECT, "no effect", "mlp.experts"),
        ("up takes the gate's A", ZERO, "zero product", "mlp.experts"),
        ("ignores the scale", FORMS, "two forms", None),
        ("gives all the last request's adapter", NEIGHBOURS, "neighbours", None),
        ("decodes at half the scale", DECODE, "decode", None),
        ("adds what the slot held", RELOAD, "reload", "self_attn.o_proj"),
        ("halves B at each fetch", RELOAD, "eviction", None),
    ],
)
def test_a_law_finds_its_fault_in_one_module(
    real_server, judge_of, monkeypatch, fault, law, signature, module
):
    monkeypatch.setattr(search, "_SECONDS_OF_GRACE", 0)
    with real_server.with_fault(fault):
        (finding,) = searched(judge_of, law).findings
    (site,) = {module_name(site_of(path)) for path in finding.case.modules}
    assert (finding.failure.signature, site) == (signature, module or site)
    assert not finding.is_allowed
    judge_of.server.has_broken_a_law = False
    assert judge_of.evaluate(finding.case).verdict == "pass"


def test_an_expert_that_few_tokens_meet_is_no_finding(real_server, judge_of):
    judge_of.server.traits = type(traits := judge_of.server.traits)(**vars(traits) | {"top_k": 0})
    case = ServerCase("effect", ("model.layers.0.mlp.experts.down_proj",), experts=1, first_expert=3)
    with real_server.with_fault("drops an expert"):
        assert judge_of.evaluate(case).verdict == "absent"


def test_a_sound_server_passes_beside_other_traffic(real_server, command, tmp_path):
    theirs = saved_by_peft(real_server.model, tmp_path / "theirs", target_modules=["o_proj"])
    is_over, ask = threading.Event(), {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 2}}

    def other_traffic():
        while not is_over.wait(0.5):
            real_server.post("generate", **ask, lora_path="theirs")

    with real_server.serving("theirs", theirs):
        (client := threading.Thread(target=other_traffic)).start()
        done = command("run", "--server", f"{real_server.url}/v1", "--scale", "0.3", "--minutes", "30")
        is_over.set()
        client.join()
        assert real_server.adapters() == ["theirs"]
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith(f"lora-conformance will load test adapters into {real_server.url}, ")
    report = report_in(tmp_path)
    assert [(one["name"][:7], one["verdict"]) for one in report["properties"]] == [("server/", "pass")] * 6
    assert 0 < report["server"]["requests"] <= 3000
    saved = [path.read_text() for path in (tmp_path / "conformance-report").glob("*.*")]
    assert KEY not in "".join((*saved, done.stdout, done.stderr))


def test_a_misread_adapter_is_named_and_replays(real_server, command, tmp_path):
    scaled = saved_by_peft(real_server.model, tmp_path / "rs", target_modules=["o_proj"], use_rslora=True)
    partial = saved_by_peft(real_server.model, tmp_path / "k", target_modules=["k_proj", "o_proj"])
    plain = saved_by_peft(real_server.model, tmp_path / "plain", target_modules=["q_proj", "v_proj"])
    adapters = [f"--adapter={folder}" for folder in (scaled, partial, plain)]
    done = command("run", "--server", real_server.url, "--model", real_server.model, *adapters, "-k", "your")
    found = {
        json.loads((tmp_path / "conformance-report" / one["case"]).read_text())["case"]["folder"]: one[
            "known"
        ]
        for one in report_in(tmp_path)["findings"]
    }
    assert found == {str(scaled): "rslora-ignored", str(partial): "first-part-missing"}, done.stdout
    assert done.returncode == 1
    assert f"lora-conformance repair {scaled} " in done.stdout
    replay = next(line for line in done.stdout.splitlines() if line.startswith("  replay: "))
    assert command(*shlex.split(replay)[2:]).returncode == 1


def test_an_adapter_that_is_on_record_as_killing_is_not_sent(real_server, judge_of, tmp_path):
    folder = saved_by_peft(
        real_server.model, tmp_path / "a", target_modules=["o_proj"], rank_pattern={"o_proj": 2}
    )
    outcome = judge_of.evaluate(ServerCase("forms", ("self_attn.o_proj",), str(folder)))
    assert outcome.verdict == "error"
    assert "was not sent, since it is on record as rank-pattern" in outcome.reason


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_the_adapters_as_they_were(real_server, tmp_path, number):
    (shared := tmp_path / "shared").mkdir()
    words = [
        "run",
        "--server",
        real_server.url,
        "--shared-folder",
        shared,
        "-k",
        "neighbours",
        "--scale",
        "50",
    ]
    program = [sys.executable, "-m", "lora_conformance.cli.main", *words]
    run = subprocess.Popen(program, cwd=tmp_path, stdout=subprocess.DEVNULL, start_new_session=True)
    while len(real_server.adapters()) < 2:
        assert run.poll() is None
    os.killpg(run.pid, number)
    assert run.wait() == (130 if number == signal.SIGINT else -number)
    for _ in range(600 if number == signal.SIGKILL else 0):
        time.sleep(0.1 * any(shared.iterdir()))
    assert (real_server.adapters(), list(shared.iterdir())) == ([], [])
