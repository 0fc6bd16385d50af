"""The few calls that the suite makes to a running server."""

import contextlib
import itertools
import json
import math
import os
import secrets
import subprocess
import sys
import tempfile
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, NamedTuple

from ...cases.inputs import BadInput
from ..errors import CannotTest, complain, one_line
from . import keeper
from .keeper import ADMIN_KEY, KEY, LOAD, UNLOAD, Exchange

MOST_REQUESTS = 3000
_TIMEOUT, _SECONDS = "LORA_CONFORMANCE_TIMEOUT", 120
_SECONDS_TO_UNLOAD = 30
# The server is busy, or has turned this one request down.
_PASSING_TROUBLE = (400, 408, 409, 429, 503)


class Declined(Exception):
    """The server has not done what a case needs. The message says why."""


class OutOfRequests(Declined):
    pass


class Question(NamedTuple):
    # None asks the base model.
    adapter: str | None
    ids: list[int]
    dp_rank: int | None = None


class Scored(NamedTuple):
    """A prompt's tokens after the first, and then the generated ones."""

    ids: list[int]
    logprobs: list[float]


def checked_url(text: str) -> str:
    try:
        parts = urllib.parse.urlsplit(text if "://" in text else f"http://{text}")
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or not text.isprintable() or " " in text:
        raise BadInput("--server needs a URL such as http://127.0.0.1:30000")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise BadInput(f"--server takes no password and no query, since it is saved; put the key in {KEY}")
    # OpenAI's clients are given the URL with /v1.
    return parts.geturl().rstrip("/").removesuffix("/v1")


def _seconds() -> float:
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(os.environ.get(_TIMEOUT) or _SECONDS)) <= 86_400:
            return seconds
    raise BadInput(f"{_TIMEOUT} must be a number of seconds, above 0 and up to 86,400")


def _complaint(text: str) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        document = json.loads(text)
        error = document.get("error_message") or document["error"]
        text = error if isinstance(error, str) else error["message"]
    return one_line(text)[:400]


def _scored(answer: Any) -> Scored:
    about = answer["meta_info"]
    if (ending := about.get("finish_reason") or {}).get("type") == "abort":
        raise Declined(f"the server aborted a request: {one_line(ending.get('message'))[:200]}")
    entries = [*about["input_token_logprobs"][1:], *about["output_token_logprobs"]]
    # JSON has no NaN.
    return Scored(
        [int(one[1]) for one in entries], [math.nan if one[0] is None else float(one[0]) for one in entries]
    )


class ServerClient:
    def __init__(self, url: str, shared_folder: Path | None, most_requests: int) -> None:
        self.url, self.requests, self._most_requests = url, 0, most_requests
        # What the names of our adapters start with.
        self.prefix = f"lora-conformance-{secrets.token_hex(6)}-"
        self.loaded: set[str] = set()
        self.pins = False
        self.on_request: Callable[[int], object] = lambda _: None
        self.host_slots: int | None = None
        # An exchange has failed or was interrupted, so the rest is left to the keeper.
        self._is_cut_off = False
        for name in (KEY, ADMIN_KEY):
            if not ((key := os.environ.get(name, "").strip()).isascii() and key.isprintable()):
                raise BadInput(f"{name} has a character that HTTP cannot carry")
        seconds = _seconds()
        try:
            self.folder = Path(tempfile.mkdtemp(prefix="lora-conformance-", dir=shared_folder)).absolute()
        except OSError as error:
            raise BadInput(f"cannot write adapters to {shared_folder}: {error.strerror}") from None
        # The server may run as another user. It needs to read only the folders that it is told of.
        self.folder.chmod(0o711)
        self._connection, theirs = Pipe()
        with theirs:
            arguments = map(str, (theirs.fileno(), url, seconds, self.folder))
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", "-m", keeper.__name__, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def close(self) -> None:
        self._connection.close()
        try:
            self._keeper.wait(_SECONDS_TO_UNLOAD)
        except subprocess.TimeoutExpired:
            complain(
                f"the server is slow to answer; process {self._keeper.pid} stays to unload {self.prefix}*"
            )

    def _document(self, route: str, status: int, text: str) -> Any:
        if not status:
            kept = f"; it may have kept our adapters, named {self.prefix}*" if self.loaded else ""
            how = "has stopped answering" if self.requests > 1 else "does not answer"
            raise CannotTest(f"the server at {self.url} {how}: /{route}: {one_line(text)}{kept}")
        if status in (401, 403):
            variable = f"{KEY} or {ADMIN_KEY}" if route in (LOAD, UNLOAD) else KEY
            need = f"does not take the key in {variable}" if os.environ.get(KEY) else f"needs a key in {KEY}"
            raise CannotTest(f"the server at {self.url} {need}: /{route}: {_complaint(text)}")
        if status in _PASSING_TROUBLE:
            raise Declined(_complaint(text))
        with contextlib.suppress(ValueError):
            if status == 200:
                return json.loads(text)
        raise CannotTest(
            f"{self.url} does not answer as SGLang's server does: /{route}: HTTP {status} {_complaint(text)[:200]}"
        )

    def _exchange(self, *exchanges: Exchange) -> list[Any]:
        # An adapter that is loaded has its unload set aside.
        needed = len(exchanges) + len(self.loaded) + 1
        if exchanges[0].route != UNLOAD and self.requests + needed > self._most_requests:
            raise OutOfRequests(f"the run has used its {self._most_requests:,} requests")
        self.requests += len(exchanges)
        self.on_request(self.requests)
        self._is_cut_off = True
        self._connection.send(list(map(tuple, exchanges)))
        responses = self._connection.recv()
        self._is_cut_off = not all(status for status, _ in responses)
        return [
            self._document(one.route, *response) for one, response in zip(exchanges, responses, strict=True)
        ]

    @contextlib.contextmanager
    def _reading(self, route: str) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError):
            raise CannotTest(f"{self.url} does not answer as SGLang's server does: /{route}") from None

    def get(self, route: str) -> dict[str, Any]:
        (document,) = self._exchange(Exchange(route))
        with self._reading(route):
            return dict(document)

    def others(self) -> list[str]:
        """The adapters that are not ours."""
        with self._reading("v1/models"):
            return [card["id"] for card in self.get("v1/models")["data"][1:] if card["id"] not in self.loaded]

    def free_host_slots(self) -> float:
        """A load past the limit would unload someone else's adapter."""
        return self.host_slots - len(self.others()) - len(self.loaded) if self.host_slots else math.inf

    def _unload(self, name: str) -> None:
        try:
            self._exchange(Exchange(UNLOAD, {"lora_name": name}))
        except Declined as reason:
            raise CannotTest(f"the server at {self.url} does not unload {name}: {reason}") from None
        self.loaded.remove(name)

    @contextlib.contextmanager
    def serving(self, folder: Path) -> Iterator[str]:
        """Yields the name that the adapter is loaded under. Names are used again, since a server never forgets one."""
        if self.free_host_slots() < 1:
            raise Declined(
                f"no slot is free: it holds {self.host_slots} adapters, and a load would evict one"
            )
        name = next(name for n in itertools.count() if (name := f"{self.prefix}{n}") not in self.loaded)
        self.loaded.add(name)
        try:
            self._exchange(Exchange(LOAD, {"lora_name": name, "lora_path": str(folder), "pinned": self.pins}))
        except Declined:
            self.loaded.remove(name)
            raise
        try:
            yield name
        finally:
            if not self._is_cut_off:
                self._unload(name)

    def score(self, batch: Sequence[Question], new_tokens: int) -> list[Scored]:
        """A request names one DP rank, so a batch takes a request for each."""
        ranks = list(dict.fromkeys(question.dp_rank for question in batch))
        exchanges = []
        for rank in ranks:
            own = [question for question in batch if question.dp_rank == rank]
            body = {
                "input_ids": [question.ids for question in own],
                "sampling_params": {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True},
                "return_logprob": True,
                # Nothing then comes from the prefix cache.
                "logprob_start_len": 0,
            }
            if any(question.adapter for question in own):
                body["lora_path"] = [question.adapter for question in own]
            exchanges.append(Exchange("generate", body if rank is None else body | {"routed_dp_rank": rank}))
        documents = self._exchange(*exchanges)
        with self._reading("generate"):
            answers = {rank: list(document) for rank, document in zip(ranks, documents, strict=True)}
            scores = [_scored(answers[question.dp_rank].pop(0)) for question in batch]
        if any(
            len(one.ids) != len(asked.ids) - 1 + new_tokens for one, asked in zip(scores, batch, strict=True)
        ):
            raise Declined("the server did not give a logprob for each token")
        return scores
