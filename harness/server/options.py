"""What the user says of a running server, and what the report does."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import Struct

from ...cases.inputs import BadInput
from ..deployments import adapter_folder
from .client import checked_url


class ServerOptions(Struct, frozen=True):
    url: str
    model: str | None = None
    shared_folder: str | None = None
    adapters: tuple[str, ...] = ()

    def announcement(self, most_requests: int) -> str:
        return (
            f"lora-conformance will load test adapters into {self.url}, send it at most {most_requests:,} "
            "requests, and unload them again. It changes nothing else there."
        )

    @property
    def for_replay(self) -> list[str]:
        flags = {"--server": self.url, "--model": self.model, "--shared-folder": self.shared_folder}
        return [word for flag, value in flags.items() if value for word in (flag, value)]


class Survey(Struct):
    """What the report says of the server."""

    flags: dict[str, Any]
    replay_flags: list[str]
    architecture: str = ""
    # The mean difference of logprobs that a change as small as a rounding error makes.
    noise: float | None = None
    requests: int = 0
    untested: list[str] = []


def add(option: Callable[..., object]) -> None:
    option("--server", metavar="URL", help="test a server that is running, by laws that need no reference")
    option("--model", help="with --server: its model's config, if the server's path cannot be read from here")
    option(
        "--shared-folder", metavar="DIR", help="with --server: where it can read the adapters that we write"
    )


def read(given: argparse.Namespace) -> ServerOptions | None:
    adapters = getattr(given, "adapter", None) or ()
    if given.server is None:
        if given.model or given.shared_folder or adapters:
            raise BadInput("--model, --adapter and --shared-folder need --server")
        return None
    if given.sglang or given.device != "cpu":
        raise BadInput("--server takes no --sglang and no --device: the server has its own")
    folders = dict.fromkeys(str(adapter_folder.read(Path(path)).path.absolute()) for path in adapters)
    return ServerOptions(checked_url(given.server), given.model, given.shared_folder, tuple(folders))
