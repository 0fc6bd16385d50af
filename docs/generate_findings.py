"""Writes findings.md from the known-findings file: `make docs`."""

from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from lora_conformance.harness import known
from lora_conformance.harness.reports.tables import markdown_text
from lora_conformance.harness.targets import PINNED

PAGE = Path(__file__).with_name("findings.md")
INTRODUCTION = f"""<!-- Written by `make docs` from fixtures/known-findings.toml. Edit that file. -->
# Findings

These faults of SGLang are on record. To see one, with its workaround, [replay](commands.md#replay) its pinned case:

    lora-conformance replay fixtures/pinned/rslora-ignored.json --sglang {PINNED}

- An id links to its first pinned case. Those of `int32-expert-offset` and `int32-token-offset` need `--device cuda`.
- "Since" is the oldest release on which the case shows the fault. [`matrix`](commands.md#matrix) runs them on every
  release.
- A cause's path is under `sglang/`. [Models](models.md) says which architectures have each fault of wiring.
- "Engine" says whether the fault shows [through the whole engine](engine.md#other-findings-through-the-engine).
"""


def _id(entry: known.Entry) -> str:
    link = f"[`{entry.id}`](../fixtures/{entry.pinned[0]})"
    return f"{link} ([upstream]({entry.upstream}))" if entry.upstream else link


def _cause(entry: known.Entry) -> str:
    if not entry.cause:
        return ""
    place = f"`{entry.cause.function}` in `{entry.cause.file}`"
    return f"{place}. {markdown_text(entry.cause.reason)}" if entry.cause.reason else place


def _table(heading: tuple[str, ...], rows: list[tuple[str | None, ...]]) -> str:
    lines = [heading, ("---",) * len(heading), *rows]
    return "".join(f"| {' | '.join(cell or '-' for cell in line)} |\n" for line in lines)


def _sections(entries: tuple[known.Entry, ...]) -> Iterator[str]:
    yield f"## Open in {PINNED}\n"
    for effect, words in known.EFFECTS.items():
        if alike := [entry for entry in entries if entry.applies_to(PINNED) and entry.effect == effect]:
            yield f"### {words.capitalize()} ({len(alike)})\n"
            rows = [(_id(e), markdown_text(e.summary), _cause(e), e.first_seen, e.engine) for e in alike]
            yield _table(("Id", "What happens", "Cause", "Since", "Engine"), rows)
    yield "## Fixed\n"
    yield "Older releases have further faults that are not on record, so a run on one may exit 1.\n"
    fixed = [entry for entry in entries if not entry.applies_to(PINNED)]
    fixed.sort(key=lambda entry: Version(str(entry.fixed_in)), reverse=True)
    rows = [
        (_id(e), markdown_text(e.summary), known.EFFECTS[e.effect], e.first_seen, e.fixed_in) for e in fixed
    ]
    yield _table(("Id", "What happened", "Effect", "Since", "Fixed in"), rows)


def text() -> str:
    return "\n".join([INTRODUCTION, *_sections(known.load().entries)])


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
