"""What `--server` sends to a server that is not ours, and what it says when it cannot go on. The server is a mock."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lora_conformance.cases import files
from lora_conformance.cases.types import ServerCase
from lora_conformance.harness import known
from lora_conformance.harness.server import search
from lora_conformance.harness.server.client import OutOfRequests
from lora_conformance.harness.server.options import ServerOptions

KEY = "hunter2Xyz"
MODEL = {"architectures": ["LlamaForCausalLM"], "hidden_size": 32, "intermediate_size": 32, "vocab_size": 99}
MODEL |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 1}
FLAGS = {"enable_lora": True, "max_lora_rank": 4, "lora_target_modules": ["all"], "version": "1.0.1"}
CASE = ServerCase("effect", ("model.layers.0.self_attn.o_proj",))


class Mock(BaseHTTPRequestHandler):
    def _usual(self, route, body):
        server = self.server
        if route == "server_info":
            return server.flags
        if route == "v1/models":
            return {"data": [{"id": name} for name in ("base", *server.adapters)]}
        if route == "generate":
            entries = [[[-1.0, token] for token in ids] for ids in body["input_ids"]]
            return [
                {"meta_info": {"input_token_logprobs": own, "output_token_logprobs": own[:1]}}
                for own in entries
            ]
        return {"architectures": MODEL["architectures"], "model_type": "llama"}

    def do_POST(self):
        route, length = self.path[1:], int(self.headers.get("Content-Length") or 0)
        body = json.loads(self.rfile.read(length) or "{}")
        self.server.routes.append(route)
        status, answer = self.server.answers.get(route, (200, self._usual(route, body)))
        if status is None:
            self.server.is_over.wait()
            return
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def mock(tmp_path, monkeypatch):
    monkeypatch.setenv("LORA_CONFORMANCE_API_KEY", KEY)
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    (tmp_path / "case.json").write_bytes(files.dumps(CASE))
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.flags = FLAGS | {"model_path": str(tmp_path), "api_key": KEY}
        server.adapters, server.answers, server.routes, server.is_over = [], {}, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.is_over.set()
        server.shutdown()


@pytest.fixture
def last_words(mock, one_line_error, tmp_path):
    def run(*words):
        code, line = one_line_error(
            "replay", "case.json", "--server", mock.url, "--report-dir=report", *words
        )
        assert KEY not in line + "".join(path.read_text() for path in (tmp_path / "report").glob("*.*"))
        return code, line

    return run


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"enable_lora": False}, "has LoRA off"),
        ({"max_host_loras": 1}, "has no free slot"),
        ({"version": "0.5.22", "max_loaded_loras": 1}, "has no free slot"),
        ({"dp_size": 2}, "data-parallel replicas"),
        ({"disaggregation_mode": "decode"}, "disaggregated"),
        ({"tokenizer_worker_num": 2}, "on record as tokenizer-workers"),
        ({"tp_size": 2, "enable_lora_overlap_loading": True}, "on record as overlap-load-splits-ranks"),
        ({"lora_use_virtual_experts": True, "max_lora_rank": 12}, "on record as odd-rank-virtual"),
        (
            {"version": "0.5.16", "dp_size": 2, "enable_dp_attention": True},
            "on record as dp-attention-buffers",
        ),
        ({"version": "0.5.9"}, "older than 0.5.10"),
    ],
)
def test_a_server_that_a_load_could_harm_is_only_read(mock, last_words, flags, cause):
    mock.flags |= flags
    mock.adapters = ["theirs"]
    code, line = last_words()
    assert code == 125
    assert cause in line
    assert set(mock.routes) <= {"server_info", "model_info", "v1/models"}


@pytest.mark.parametrize(
    ("route", "answer", "cause"),
    [
        (
            "server_info",
            (401, {"error": f"bad key {KEY}"}),
            "does not take the key in LORA_CONFORMANCE_API_KEY",
        ),
        ("server_info", (302, {}), "does not answer as SGLang's server does"),
        ("server_info", (200, [1]), "does not answer as SGLang's server does"),
        ("load_lora_adapter", (403, {"error": "needs admin-api-key"}), "needs admin-api-key"),
        ("load_lora_adapter", (400, {"error_message": "Repo id must be"}), "--shared-folder"),
        ("generate", (200, [{}]), "does not answer as SGLang's server does"),
        ("generate", (None, None), "has stopped answering: /generate: no answer within 1 s"),
    ],
)
def test_trouble_gets_one_line_and_each_load_its_unload(mock, last_words, monkeypatch, route, answer, cause):
    monkeypatch.setenv("LORA_CONFORMANCE_TIMEOUT", "1")
    mock.answers[route] = answer
    code, line = last_words()
    assert code == 125
    assert cause in line
    loads = 0 if route == "load_lora_adapter" else mock.routes.count("load_lora_adapter")
    assert mock.routes.count("unload_lora_adapter") == loads
    assert "elsewhere" not in mock.routes


def test_another_models_config_is_refused_before_any_load(mock, last_words, tmp_path):
    (tmp_path / "wider.json").write_text(json.dumps(MODEL | {"hidden_size": 64}))
    assert "has other sizes than the server's own" in last_words("--model", "wider.json")[1]
    mock.flags["model_path"] = "someone/a-model"
    (tmp_path / "other.json").write_text(json.dumps(MODEL | {"architectures": ["Qwen3ForCausalLM"]}))
    assert "the server runs LlamaForCausalLM" in last_words("--model", "other.json")[1]
    assert "give it with --model" in last_words()[1]
    assert "load_lora_adapter" not in mock.routes


@pytest.mark.parametrize(
    ("flags", "sent", "warning"),
    [
        ({"version": "0.5.11", "tp_size": 4}, "o_proj", "kv-replication"),
        ({"version": "0.5.11", "tp_size": 2}, "v_proj", "stale-embedding-slot"),
    ],
)
def test_modules_that_the_record_warns_of_are_left_out_and_named(mock, flags, sent, warning):
    mock.flags |= flags
    with search.connected(ServerOptions(mock.url), known.load(), 100) as judge:
        names = {one.name for one in judge.server.projections}
    assert sent in names
    assert "lm_head" not in names
    assert ("v_proj" in names) == (warning != "kv-replication")
    assert warning in " ".join(judge.server.survey.untested)


def test_an_adapter_of_ours_that_others_have_evicted_is_no_error(mock):
    mock.answers["unload_lora_adapter"] = (400, {"error_message": "LoRA with name ours does not exist"})
    with search.connected(ServerOptions(mock.url), known.load(), 100) as judge:
        assert judge.server.client.loaded == set()
    assert mock.routes.count("load_lora_adapter") == mock.routes.count("unload_lora_adapter")


def test_the_cap_on_requests_holds_with_the_unloads(mock):
    with search.connected(ServerOptions(mock.url), known.load(), 40) as judge, pytest.raises(OutOfRequests):
        for _ in range(40):
            judge.evaluate(CASE)
    assert 36 <= len(mock.routes) <= 40
    assert mock.routes.count("load_lora_adapter") == mock.routes.count("unload_lora_adapter")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["replay", "case.json"], "needs a running server"),
        (["export", "case.json", "out"], "needs a running server"),
        (["replay", "case.json", "--server", f"http://me:{KEY}@127.0.0.1:1"], "takes no password"),
        (["replay", "case.json", "--server", "ftp://127.0.0.1"], "needs a URL"),
        (["replay", "case.json", "--model", "."], "need --server"),
    ],
)
def test_bad_usage_sends_nothing(mock, one_line_error, words, cause):
    code, line = one_line_error(*words)
    assert (code, mock.routes) == (2, [])
    assert cause in line
    assert KEY not in line
