"""Marks findings and unreached statements on a pull request's diff, with GitHub's workflow commands."""

from collections.abc import Iterator
from pathlib import Path

from ..errors import printable
from .story import Record, Story, label_of, summary_of


def _escaped(text: str, also: str = "") -> str:
    return "".join(f"%{ord(c):02X}" if c in f"%\r\n{also}" else c for c in text)


def _command(level: str, lines: list[str], **properties: object) -> str:
    given = ",".join(f"{name}={_escaped(printable(str(value)), ':,')}" for name, value in properties.items())
    message = "\n".join(map(printable, lines))
    return f"::{level} {given}::{_escaped(message)}"


def _likeliest_place(finding: Record) -> list[Record]:
    statements = finding["changed_statements"]
    return [one for one in statements if f"{one['file']}:{one['function'] or ''}" in finding["suspects"]][:1]


def commands(story: Story) -> Iterator[str]:
    package = Path(story.report["target"]["path"], "sglang")
    repository = next((folder for folder in package.parents if (folder / ".git").exists()), package.parent)
    inside = package.relative_to(repository)
    for finding in (found for alike in story.by_effect(allowed=False).values() for found in alike):
        place = {}
        for statement in _likeliest_place(finding):
            place = {"file": inside / statement["file"], "line": statement["line"]}
        lines = [summary_of(finding), *finding["description"], f"replay: {story.replay(finding)}"]
        yield _command("error", lines, **place, title=f"LoRA conformance: {label_of(finding)}")
    for stretch in story.unreached:
        place = {"file": inside / stretch.file, "line": stretch.first, "endLine": stretch.last}
        yield _command("warning", [stretch.reason], **place, title="LoRA conformance: not run")
