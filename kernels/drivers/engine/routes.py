"""Asks each route of the HTTP server that takes a model or an adapter, and notes whom the scheduler serves.

The routes and their fields come from the server's own OpenAPI document. Few of them answer with logprobs.
"""

import json
from typing import Any

import httpx

from ....cases.observations import RouteAnswer
from ....cases.types import EveryRoute
from ...bridge.features import around, need
from ...monitors.shared_log import SharedLog

MODEL = "base"
Body = dict[str, Any]

_TEXT = "5 6 7"
# A route gets those of these fields that its schema has.
_FIELDS: Body = {
    "model": MODEL,
    **dict.fromkeys(("text", "prompt", "input", "query", "state"), _TEXT),
    **{name: [_TEXT] for name in ("texts", "items", "documents")},
    "messages": [{"role": "user", "content": _TEXT}],
    "instances": [{"text": _TEXT}],
    "tokens": [5, 6],
    "embedding_types": ["float"],
    "label_token_ids": [2, 3],
}
# A route that has both fields takes only the first, or means something else by the second.
_RATHER_THAN = {"input": "text", "messages": "prompt"}
# Two routes have a field of this name, each in a form of its own.
_QUESTIONS = {
    "input": [{"id": "q", "type": "score", "question": _TEXT, "levels": ["2", "3"]}],
    "state": {"q": {"type": "score", "instructions": _TEXT, "criteria": ["2", "3"]}},
}
# A route that takes any object, as SageMaker's does, is asked as for a chat.
_OF_A_CHAT = {"model", "messages", "max_tokens", "stream", "lora_path"}
# Vertex's route takes the fields of a native request within this one.
_NESTED = "parameters"


def _fields_of(schema: Body, components: Body) -> set[str]:
    if reference := schema.get("$ref"):
        return _fields_of(components[reference.rpartition("/")[2]], components)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return {name for choice in choices for name in _fields_of(choice, components)}
    return set(schema.get("properties") or (_OF_A_CHAT if schema.get("additionalProperties") else ()))


def _listed(document: Body) -> dict[str, set[str]]:
    """The fields of each route. One with a `lora_name` loads an adapter, and serves none."""
    fields = {
        path: _fields_of(content["schema"], document["components"]["schemas"])
        for path, methods in document["paths"].items()
        for method in methods.keys() & {"post", "put"}
        for content in methods[method].get("requestBody", {}).get("content", {}).values()
    }
    return {
        path: names
        for path, names in fields.items()
        if names & {"model", "lora_path", _NESTED} and "lora_name" not in names
    }


def _lengths(tokens: int) -> Body:
    return {
        **dict.fromkeys(("max_tokens", "max_output_tokens"), tokens),
        "sampling_params": {"max_new_tokens": tokens},
        "options": {"num_predict": tokens},
    }


def _body(fields: set[str], name: str | None, event: EveryRoute, tokens: int) -> Body | None:
    """None if the route has no field for that way of naming an adapter."""
    if _NESTED in fields:
        nested = _body({"lora_path", "sampling_params"}, name, event, tokens)
        return nested and {"instances": _FIELDS["instances"], _NESTED: nested}
    values = (
        _FIELDS
        | _lengths(tokens)
        | {
            "stream": event.streamed,
            "questions": _QUESTIONS["state" if "state" in fields else "input"],
        }
    )
    taken = fields - {other for first, other in _RATHER_THAN.items() if first in fields}
    body = {key: value for key, value in values.items() if key in taken}
    if name is None:
        return body
    key, value = {
        "field": ("lora_path", name),
        "suffix": ("model", f"{MODEL}:{name}"),
        "bare": ("model", name),
    }[event.naming]
    return body | {key: value} if key in fields else None


class Routes:
    """Make it before the server starts."""

    def __init__(self, embeds: bool) -> None:
        # A second token kills a server of embeddings. Older releases take two off the length of a response.
        self._tokens = 1 if embeds else 3
        self._log, managers = SharedLog(), list[Any]()
        self._fields: dict[str, set[str]] = {}
        # Those that serve the base model, when they are asked for it with the fields above.
        self.working: set[str] = set()
        # Those that do not. One that answers without running the model, as a tokenizer's does, is neither.
        self.untested: set[str] = set()

        @around(need("LoRAManager", "sglang.srt.lora.lora_manager"), "__init__")
        def keep(stock: Any, manager: Any, *args: Any, **kwargs: Any) -> None:
            managers.append(manager)
            stock(manager, *args, **kwargs)

        @around(need("Req", "sglang.srt.managers.schedule_batch"), "__init__")
        def note(stock: Any, request: Any, *args: Any, **kwargs: Any) -> None:
            stock(request, *args, **kwargs)
            reference = managers[0].lora_refs.get(request.lora_id) if request.lora_id else None
            self._log.append(json.dumps(reference and reference.lora_name).encode() + b"\n")

    async def _ask(self, http: httpx.AsyncClient, url: str, path: str, body: Body) -> RouteAnswer:
        self._log.take()
        # The server drops the connection after a route has raised.
        response = await http.post(url + path, json=body, headers={"Connection": "close"})
        served = frozenset(map(json.loads, self._log.take().splitlines()))
        takes_adapters = bool(self._fields[path] & {"lora_path", _NESTED})
        return RouteAnswer(response.status_code, response.text[:400], served, takes_adapters)

    async def _discover(self, http: httpx.AsyncClient, url: str) -> None:
        self._fields = _listed((await http.get(f"{url}/openapi.json")).raise_for_status().json())
        for path, fields in self._fields.items():
            answer = await self._ask(http, url, path, _body(fields, None, EveryRoute(), self._tokens) or {})
            if answer.status != httpx.codes.OK:
                self.untested.add(path)
            elif answer.served:
                self.working.add(path)

    async def ask_all(
        self, http: httpx.AsyncClient, url: str, name: str | None, event: EveryRoute
    ) -> dict[str, RouteAnswer]:
        if not self._fields:
            await self._discover(http, url)
        bodies = {path: _body(self._fields[path], name, event, self._tokens) for path in sorted(self.working)}
        return {path: await self._ask(http, url, path, body) for path, body in bodies.items() if body}
