"""The process that makes every request to a running server, and unloads our adapters when its parent is gone.

It is out of reach of Ctrl-C, and finishes a request that it has begun. Some releases never let go of an adapter
whose client has hung up.
"""

import contextlib
import os
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import requests

from ..deployments.secrets import HIDDEN
from ..errors import complain, one_line

KEY, ADMIN_KEY = "LORA_CONFORMANCE_API_KEY", "LORA_CONFORMANCE_ADMIN_API_KEY"
LOAD, UNLOAD = "load_lora_adapter", "unload_lora_adapter"
_SECONDS_TO_CONNECT = 10
_SECONDS_FOR_A_LAST_TRY = 5


class Exchange(NamedTuple):
    route: str
    # Without one, it is a GET.
    body: dict[str, Any] | None = None


# A status and its text, or 0 and why there is none.
Response = tuple[int, str]


def _innermost(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or one_line(error)


class _Caller:
    def __init__(self, url: str, seconds: float) -> None:
        self._url, self._seconds = url, seconds
        self._keys = [os.environ.get(name, "").strip() for name in (KEY, ADMIN_KEY)]
        self._threads = ThreadPoolExecutor(64)
        self._loaded: set[str] = set()
        self._has_lost_touch = False

    def _send(self, route: str, body: dict[str, Any] | None) -> Response:
        key = (self._keys[1] if route in (LOAD, UNLOAD) else "") or self._keys[0] or self._keys[1]
        name = body and body.get("lora_name")
        if name and route == LOAD:
            self._loaded.add(name)
        with requests.Session() as session:
            # A proxy or a redirect would take the request, and the key, to another address.
            session.trust_env = False
            response = session.request(
                "GET" if body is None else "POST",
                f"{self._url}/{route}",
                json=body,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=(_SECONDS_TO_CONNECT, None),
                allow_redirects=False,
                verify=os.environ.get("REQUESTS_CA_BUNDLE") or True,
            )
        status = response.status_code
        if route == UNLOAD and "does not exist" in response.text:
            # Someone else's load has evicted it.
            status = 200
        if name and (400 <= status < 500 if route == LOAD else status == 200):
            self._loaded.discard(name)
        return status, response.text

    def _told(self, response: Response) -> Response:
        status, text = response
        self._has_lost_touch |= not status
        for key in filter(None, self._keys) if status != 200 else ():
            text = text.replace(key, HIDDEN)
        return status, text

    def exchange(self, exchanges: list[Exchange]) -> list[Response]:
        """They all go at once."""
        end, responses = time.monotonic() + self._seconds, []
        for sent in [self._threads.submit(self._send, *exchange) for exchange in exchanges]:
            try:
                responses.append(sent.result(max(end - time.monotonic(), 0)))
            except TimeoutError:
                responses.append((0, f"no answer within {self._seconds:g} s"))
            except Exception as error:
                responses.append((0, _innermost(error)))
        return list(map(self._told, responses))

    def unload_the_rest(self) -> None:
        # The run's own last line says what a server that does not answer may have kept.
        was_told = self._has_lost_touch
        self._seconds = min(self._seconds, _SECONDS_FOR_A_LAST_TRY) if was_told else self._seconds
        self.exchange([Exchange(UNLOAD, {"lora_name": name}) for name in self._loaded])
        if self._loaded and not was_told:
            complain(f"the server did not unload {', '.join(sorted(self._loaded))}")


def _serve(descriptor: str, url: str, seconds: str, folder: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    keeper = _Caller(url, float(seconds))
    with contextlib.suppress(EOFError, OSError), Connection(int(descriptor)) as parent:
        while True:
            parent.send(keeper.exchange(parent.recv()))
    keeper.unload_the_rest()
    shutil.rmtree(folder, ignore_errors=True)
    # A thread may still wait for its answer.
    os._exit(0)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
