"""Takes a pasted command apart: what runs the server, its variables, its mounts, and SGLang's own flags."""

import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from ...cases.inputs import BadInput
from . import secrets

_SERVER = re.compile(r"(.*/)?(sglang(_router)?[./]launch_server(\.py)?|launch_server\.py)")
_VARIABLE = re.compile(r"(?:-e|--env=)?([A-Z_][A-Z0-9_]*)=(.*)", re.DOTALL)
_SHELL_OPERATOR = re.compile(r"\|[|&]?|&&?|;|[\d&]?>.*")
_WHAT_TO_PASTE = "paste the command that starts the server: `python -m sglang.launch_server --model-path ...`"


@dataclass(frozen=True)
class Pasted:
    """A command in its parts, with its secrets hidden."""

    # All before the flags, as a command that the suite advises can repeat it.
    program: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    # By a folder or a file in the container, the one on this machine.
    mounts: dict[str, str] = field(default_factory=dict)
    working_folder: str = ""
    # Arguments for huggingface_hub: the command's own token and endpoint.
    hub: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def served_model(self) -> str | None:
        """The MODEL of `sglang serve MODEL`."""
        return self.program[-1] if self.program[-2:-1] == ("serve",) else None

    def local(self, path: str) -> str:
        """Where a path that the server is given lies on this machine."""
        inside = PurePosixPath(self.working_folder, path)
        for mount in sorted(self.mounts, key=len, reverse=True):
            if inside.is_relative_to(mount):
                found = Path(_expanded(self.mounts[mount]), inside.relative_to(mount))
                # Under a working folder, the name may also be a Hugging Face id.
                return str(found) if path.startswith("/") or found.exists() else path
        return _expanded(path)

    @property
    def local_flags(self) -> list[str]:
        """The flags for SGLang's parser, which opens the file of --config on this machine."""
        pairs = itertools.pairwise(("", *self.flags))
        return [self.local(word) if before == "--config" else word for before, word in pairs]


def _expanded(path: str) -> str:
    """Expands a path as the shell would have, had the command not been in quotes."""
    here = re.sub(r"^\$(\(pwd\)|PWD\b|\{PWD\})", ".", path)
    return re.sub(r"^(~|\$HOME|\$\{HOME\})(?=/|$)", lambda _: str(Path.home()), here)


def _is_a_command(word: str) -> bool:
    return not word.lstrip().startswith(("{", "[")) and bool(re.search(r"\s--\w|sglang serve\s", word))


def _split(words: Sequence[str]) -> Iterator[str]:
    """A command may come in quotes, whole or after `bash -c`, and with the backslashes of its line ends."""
    for word in words:
        if not _is_a_command(word):
            yield from [word.strip()] if word.strip() not in ("", "\\") else []
            continue
        try:
            parts = shlex.split(re.sub(r"\\[ \t]*\r?\n|^\s*#.*$", " ", word, flags=re.MULTILINE))
        except ValueError as error:
            raise BadInput(f"cannot split the launch command into words: {error}") from None
        yield from _split(parts) if parts != [word] else parts


def _program_span(words: list[str]) -> tuple[int, int]:
    """Where the server's own program starts, and where its flags do."""
    for position, (before, word) in enumerate(itertools.pairwise(["", *words])):
        if _SERVER.fullmatch(word) or (word == "serve" and PurePosixPath(before).name == "sglang"):
            start = max(position - 1 - (before == "-m"), 0)
            break
    else:
        # An image may have the server as its entry point.
        is_in_a_container = {"docker", "podman"} & set(words[:2])
        images = [at for at, word in enumerate(words) if re.fullmatch(r"\w[^:=]*sglang[^/=]*", word)]
        after_variables = next(
            (at for at, word in enumerate(words) if not _VARIABLE.fullmatch(word)), len(words)
        )
        position = images[-1] if is_in_a_container and images else after_variables - 1
        start = position + 1
        if words[start : start + 1] and not words[start].startswith("-"):
            raise BadInput(
                f"`{secrets.hidden_in_words(words)[start][:60]}` is not SGLang's server; {_WHAT_TO_PASTE}"
            )
    return start, next(
        (at for at in range(position + 1, len(words)) if words[at].startswith("-")), len(words)
    )


def _values_of(options: tuple[str, ...], words: list[str]) -> Iterator[str]:
    for before, word in itertools.pairwise(["", *words]):
        if before in options:
            yield word
        elif word.partition("=")[0] in options and "=" in word:
            yield word.partition("=")[2]


def _mounts(words: list[str]) -> dict[str, str]:
    volumes = [volume.split(":") for volume in _values_of(("-v", "--volume"), words)]
    mounts = {parts[1]: parts[0] for parts in volumes if len(parts) > 1}
    for mount in _values_of(("--mount",), words):
        source = re.search(r"\b(?:source|src)=([^,]+)", mount)
        target = re.search(r"\b(?:target|dst|destination)=([^,]+)", mount)
        mounts |= {target[1]: source[1]} if source and target else {}
    return mounts


def _variables(words: list[str]) -> dict[str, str]:
    lines = []
    for name in _values_of(("--env-file",), words):
        try:
            lines += Path(_expanded(name)).read_text(encoding="utf-8-sig", errors="replace").splitlines()
        except OSError as error:
            raise BadInput(f"cannot read the --env-file {name}: {error.strerror}") from None
    handed_on = {name: os.environ[name] for name in _values_of(("-e", "--env"), words) if name in os.environ}
    assigned = filter(
        None, (_VARIABLE.fullmatch(word.strip().removesuffix(";")) for word in (*lines, *words))
    )
    return handed_on | {found[1]: found[2] for found in assigned}


def of_flags(words: Sequence[str]) -> Pasted:
    """For words that no shell has seen."""
    return Pasted(flags=tuple(secrets.hidden_in_words(words)))


def read(given: Sequence[str]) -> Pasted:
    words = list(_split(given))
    if trainers := [word.partition("=")[0] for word in words if word.startswith("--sglang-")]:
        raise BadInput(
            f"{trainers[0][:60]} is a trainer's flag; {_WHAT_TO_PASTE}, with "
            f"--{trainers[0][:60].removeprefix('--sglang-')} in its place, and without the trainer's other flags"
        )
    start, first_flag = _program_span(words)
    variables, shown = _variables(words[:start]), secrets.hidden_in_words(words)
    before, program = shown[:start], shown[start:first_flag]
    mounts, folders = _mounts(before), list(_values_of(("-w", "--workdir"), before))
    if any(
        word in ("-c", "-lc", "export") or _SHELL_OPERATOR.fullmatch(word) or ";" in word for word in before
    ):
        # Joined again, these words would lose their meaning to the shell.
        before = secrets.hidden_in_words([f"{name}={value}" for name, value in variables.items()])
    of_the_hub = {"token": variables.get("HF_TOKEN", ""), "endpoint": variables.get("HF_ENDPOINT", "")}
    return Pasted(
        (*before, *program),
        tuple(itertools.takewhile(lambda word: not _SHELL_OPERATOR.fullmatch(word), shown[first_flag:])),
        {name: secrets.hidden(value, name) for name, value in variables.items()},
        mounts,
        folders[-1] if folders else "",
        {name: value for name, value in of_the_hub.items() if re.fullmatch(r"hf_\w+|https?://.+", value)},
    )
