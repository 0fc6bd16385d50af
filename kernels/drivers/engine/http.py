"""Makes each kind of call through SGLang's HTTP server, on loopback. Nothing is stepped there."""

import asyncio
import json
import multiprocessing
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import httpx
import uvicorn
from tokenizers import Tokenizer, models, pre_tokenizers
from uvicorn.supervisors import Multiprocess

from ....cases import events, folders
from ....cases.deployment import Deployment
from ....cases.observations import Call, Observation, Reply
from ....cases.server_flags import Flags
from ....cases.types import Abort, EveryRoute, Generate, Load, Unload
from ...bridge import files
from ...bridge.features import UTILS, need
from ...stand_ins.usage import note
from . import start
from .answers import Answers
from .routes import MODEL, Routes

_KEY = "admin"
_CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


def _write_tokenizer(folder: Path, vocab: int) -> None:
    """The OpenAI routes answer in text. Here a token's text is its id."""
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(vocab)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _serve(arguments: dict[str, Any], listeners: list[socket.socket]) -> None:
    """Each tokenizer worker gets a port of its own, so that the case decides which of them takes a call."""
    stock = uvicorn.Server.run

    def run_workers(supervisor: Any) -> None:
        workers = [
            multiprocessing.Process(target=stock, args=(uvicorn.Server(supervisor.config), [listener]))
            for listener in listeners
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()

    uvicorn.Server.run = lambda server, sockets=None: stock(server, listeners)  # type: ignore[method-assign, assignment]
    Multiprocess.run = run_workers  # type: ignore[method-assign, assignment]
    server_args = need("ServerArgs", "sglang.srt.server_args")(**arguments)
    need("launch_server", "sglang.srt.entrypoints.http_server")(server_args)


def _error_of(response: httpx.Response, made: Call) -> str | None:
    if response.is_success:
        return None
    if response.is_server_error:
        made.exception = f"HTTP {response.status_code}"
    return response.text[:400]


class HttpClient:
    def __init__(self, deployment: Deployment, defaults: Flags, folder: Path, seen: Observation) -> None:
        note("worker-ports")
        self._deployment, self._folder, self._seen = deployment, folder, seen
        self._routes = Routes(embeds=bool(deployment.flags.get("is_embedding")))
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        of_a_server = {
            "served_model_name": MODEL,
            "admin_api_key": _KEY,
            "skip_tokenizer_init": False,
            "skip_server_warmup": True,
        }
        arguments = start.arguments(deployment, defaults | of_a_server, folder)
        arguments |= {"host": "127.0.0.1", "port": port}
        self._ranks = arguments["tp_size"] * arguments["pp_size"]
        _write_tokenizer(Path(arguments["model_path"]), deployment.config["vocab_size"])
        listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(arguments["tokenizer_worker_num"])]
        self._urls = [f"http://127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
        multiprocessing.Process(target=_serve, args=(arguments, listeners)).start()
        options: dict[str, Any] = {"timeout": None, "trust_env": False, "verify": False}
        self._blocking = httpx.Client(**options)
        self._http = httpx.AsyncClient(**options, headers={"Authorization": f"Bearer {_KEY}"})
        self._streams: dict[int, tuple[asyncio.Task[Any] | None, asyncio.Event]] = {}
        self.loaded()

    def loaded(self) -> frozenset[str]:
        """What any worker lists, every worker must serve."""
        cards: Iterable[Any] = (
            card for url in self._urls for card in self._blocking.get(f"{url}/v1/models").json()["data"]
        )
        return frozenset(card["id"] for card in cards) - {MODEL}

    def _url(self, step: int, route: str) -> str:
        return f"{self._urls[step % len(self._urls)]}/{route}"

    async def _complete(self, step: int, event: Generate, made: Call) -> None:
        native = self._deployment.requests[step]
        body = {
            "model": f"{MODEL}:{native['lora_path']}" if "lora_path" in native else MODEL,
            "prompt": native["input_ids"],
            "max_tokens": event.new_tokens,
            "n": event.samples,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": 1,
        }
        response = await self._http.post(self._url(step, "v1/completions"), json=body)
        made.error = _error_of(response, made)
        for scores in () if made.error else (choice["logprobs"] for choice in response.json()["choices"]):
            made.replies.append(
                Reply(0, tuple(map(int, scores["tokens"])), (), tuple(scores["token_logprobs"]))
            )

    async def generate(self, step: int, event: Generate, made: Call) -> None:
        _, has_begun = self._streams[step] = asyncio.current_task(), asyncio.Event()
        answers, body = Answers(event), self._deployment.requests[step]
        try:
            if event.openai:
                await self._complete(step, event, made)
                return
            async with self._http.stream("POST", self._url(step, "generate"), json=body) as response:
                if not response.is_success:
                    await response.aread()
                    made.error = _error_of(response, made)
                    return
                async for line in response.aiter_lines():
                    if (text := line.removeprefix("data:").strip()) in ("", "[DONE]"):
                        continue
                    if "error" in (answer := json.loads(text)):
                        made.error = str(answer["error"])
                    else:
                        answers.add(answer)
                    has_begun.set()
        finally:
            has_begun.set()
            made.replies += answers.replies()

    async def routes(self, step: int, event: EveryRoute, made: Call) -> None:
        name = None if event.adapter is None else self._deployment.name_of(event.adapter)
        made.routes = await self._routes.ask_all(self._http, self._urls[step % len(self._urls)], name, event)
        self._seen.routes |= self._routes.working | self._routes.untested
        self._seen.tested_routes |= made.routes.keys() if name else set()

    async def abort(self, step: int, event: Abort, made: Call) -> None:
        """The client hangs up as soon as it has the first part of its answer."""
        for aborted in events.aborted_among(self._deployment.calls, step):
            task, has_begun = self._streams[aborted]
            await has_begun.wait()
            assert task
            task.cancel()

    async def _change(self, step: int, route: str, body: dict[str, Any], made: Call) -> None:
        response = await self._http.post(self._url(step, route), json=body)
        made.error = _error_of(response, made)
        if made.error is None:
            made.reported = frozenset(response.json()["loaded_adapters"] or ())

    def _as_tensors(self, event: Load) -> dict[str, Any]:
        """JSON takes the payloads as text. Older releases take one for all ranks."""
        folder = self._deployment.adapter_folder(event.adapter, event.flaw)
        tensors, serializer = files.in_torch(folder.own_weights), need("MultiprocessingSerializer", *UTILS)
        payloads = [serializer.serialize(tensors, output_str=True) for _ in range(self._ranks)]
        config = json.loads(folder.texts[folders.ADAPTER_CONFIG])
        return {
            "config_dict": config,
            "serialized_named_tensors": payloads,
            "serialized_tensors": payloads[0],
        }

    async def load(self, step: int, event: Load, made: Call) -> None:
        deployment, adapter = self._deployment, self._deployment.adapters[event.adapter]
        body = {"lora_name": deployment.name_of(events.name_index(event)), "pinned": adapter.pinned}
        if adapter.loaded == "as-tensors":
            await self._change(step, "load_lora_adapter_from_tensors", body | self._as_tensors(event), made)
        else:
            path = start.path_for(deployment, self._folder, event)
            await self._change(step, "load_lora_adapter", body | {"lora_path": path}, made)

    async def unload(self, step: int, event: Unload, made: Call) -> None:
        await self._change(
            step, "unload_lora_adapter", {"lora_name": self._deployment.name_of(event.adapter)}, made
        )
