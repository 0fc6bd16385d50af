"""issue.md: the text of an upstream report."""

import difflib
import importlib.metadata
import platform
import re
from collections.abc import Iterable, Iterator

from ...cases.wording import describe
from ..errors import printable
from ..known import EFFECTS
from ..reports import text as terminal
from ..reports.tables import markdown_text
from .subject import Attempt, Subject

_TELLING = re.compile(r"expected |\w*(Error|Exception|OutOfBounds)\b.*: |Timeout \(")
_MOST_LINES = 40


def _fenced(lines: Iterable[str], language: str = "text") -> str:
    """No line can close the fence."""
    body = "\n".join(map(printable, lines))
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", body))])
    return f"{fence}{language}\n{body}\n{fence}"


def _expected_and_got(subject: Subject, attempt: Attempt) -> Iterator[str]:
    found = subject.failure
    if found is None:
        yield f"The case does not fail on {markdown_text(subject.target.name)}."
        return
    if found.is_stop or found.kind == "refusal":
        yield "Expected: the adapter is served, or is turned down with a message while the server goes on. Got:"
    else:
        yield "Expected: the outputs of transformers, with the adapter applied. Got:"
    told = (line[:300] for line in attempt.repro.output.splitlines() if _TELLING.search(line))
    shown = [line for line in dict.fromkeys(told) if "see the output above" not in line][:6]
    if shown and not attempt.doubt:
        yield _fenced(shown)
        yield "At the smallest widths:"
    yield _fenced([terminal.title(found), *found.message.split("\n"), *terminal.logged(found)])


def _cause(subject: Subject, attempt: Attempt) -> Iterator[str]:
    cause, found = subject.entry and subject.entry.cause, subject.failure
    if cause:
        yield markdown_text(
            f"{cause.function} in sglang/{cause.file}. {subject.entry and subject.entry.summary}."
        )
    else:
        yield "Not known yet." + (markdown_text(f" It shows at {found.signature}.") if found else "")
    if attempt.control and not attempt.doubt:
        before, after = (run.script.splitlines()[1:] for run in (attempt.repro, attempt.control))
        changes = difflib.unified_diff(before, after, lineterm="", n=0)
        lines = [line for line in changes if line[:2] not in ("@@", "--", "++")]
        yield "`control.py` passes. It differs in this:"
        yield _fenced([*lines[:_MOST_LINES], "..."] if len(lines) > _MOST_LINES else lines, "diff")


def _releases(subject: Subject) -> str:
    entry, version = subject.entry, subject.target.version
    notes = [f"Seen on {version or 'a checkout'}."] if subject.failure else []
    if entry and entry.first_seen:
        notes.append(f"The oldest release that is known to have it is {entry.first_seen}.")
    if entry:
        notes.append(f"{entry.fixed_in} fixes it." if entry.fixed_in else "No release fixes it yet.")
    return markdown_text(" ".join(notes if entry else [*notes, "No other release has been tried."]))


def _environment(subject: Subject) -> list[str]:
    versions = {"sglang": str(subject.target.version or "a checkout"), "python": platform.python_version()}
    versions |= subject.judge.environment() | {"transformers": importlib.metadata.version("transformers")}
    lines = [f"{name}: {value}" for name, value in versions.items() if name != "interpreter"]
    if subject.judge.device == "cpu":
        lines.append(
            "device: a CPU, with SGLang's kernels on Triton's interpreter. The script has not run on a GPU."
        )
    return lines


def text(subject: Subject, attempt: Attempt) -> str:
    entry, found = subject.entry, subject.failure
    by_kind = (
        "" if not found else "the server crashes or hangs" if found.is_stop else EFFECTS["silently-wrong"]
    )
    effect = EFFECTS[entry.effect] if entry and entry.effect else by_kind
    status = f"**The script does not reproduce it:** {markdown_text(attempt.doubt)}." if attempt.doubt else ""
    sections = {
        "Smallest input": [
            _fenced(describe(attempt.case)),
            status
            or "`python repro.py` shows it, at widths that suit the CUDA kernels. pytest collects it too.",
            "<details><summary>repro.py</summary>",
            _fenced(attempt.repro.script.splitlines(), "python"),
            "</details>",
        ],
        "Expected and got": _expected_and_got(subject, attempt),
        "Effect": [f"{effect.capitalize()}." if effect else "None here."],
        "Cause": _cause(subject, attempt),
        "Releases": [
            _releases(subject),
            *([f"See also {markdown_text(entry.upstream)}"] if entry and entry.upstream else []),
        ],
        "Workaround": [markdown_text((entry and entry.workaround) or "None is known.")],
        "Environment": [_fenced(_environment(subject))],
    }
    blocks = [block for heading, own in sections.items() for block in (f"## {heading}", *own)]
    return "\n\n".join([f"# [Bug] LoRA: {markdown_text(subject.title)}", *blocks]) + "\n"
