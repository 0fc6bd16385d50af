"""A run's summary.md, for a job's summary or a comment on a pull request."""

from collections.abc import Iterator

from ..errors import printable
from .changes import counted
from .story import Record, Story, label_of, summary_of
from .tables import markdown_text

# GitHub takes 65,536 characters for a comment.
_MOST_IN_FULL, _MOST_STRETCHES = 10, 100


def _item(found: Record) -> str:
    return f"- **{markdown_text(label_of(found))}**: {markdown_text(summary_of(found))} ({found['case']})"


def _in_full(found: Record, story: Story) -> str:
    lines = [*found["description"], *found["message"].split("\n"), *story.blame(found), story.replay(found)]
    # Code in a list's item. Unlike a fence, no text can end it.
    return f"{_item(found)}\n\n" + "\n".join(f"      {printable(line)}" for line in lines) + "\n"


def _groups(groups: dict[str, list[Record]], story: Story | None = None) -> Iterator[str]:
    """With the `story`, the first findings come with their cases."""
    room = iter(range(_MOST_IN_FULL))
    for effect, findings in groups.items():
        yield f"### {effect.capitalize()}"
        yield "\n".join(
            _in_full(f, story) if story and next(room, None) is not None else _item(f) for f in findings
        )


def _unreached(story: Story) -> Iterator[str]:
    if stretches := story.unreached:
        yield "### Changed, and not run"
        yield "\n".join(f"- {markdown_text(str(stretch))}" for stretch in stretches[:_MOST_STRETCHES])
    if len(stretches) > _MOST_STRETCHES:
        yield f"The report has {len(stretches) - _MOST_STRETCHES} more such places."


def _folded(heading: str, blocks: list[str]) -> list[str]:
    return [f"<details><summary>{heading}</summary>", *blocks, "</details>"]


def as_markdown(story: Story) -> str:
    blocks = [f"**{markdown_text(story.report['verdict'])}**", *map(markdown_text, story.notes)]
    blocks += _groups(story.by_effect(allowed=False), story)
    blocks += _unreached(story)
    if allowed := story.by_effect(allowed=True):
        count = counted(sum(map(len, allowed.values())), "known or inherited finding")
        blocks += _folded(count, list(_groups(allowed)))
    if never := story.never_entered:
        items = [
            f"- {markdown_text(file)}: {markdown_text(', '.join(names))}" for file, names in never.items()
        ]
        blocks += _folded(
            f"{counted(sum(map(len, never.values())), 'function')} never entered", ["\n".join(items)]
        )
    if rows := [
        f"| {markdown_text(name)} | {verdict} | {cases} |" for name, verdict, cases in story.properties
    ]:
        table = "\n".join(["| Property | Verdict | Cases |", "|---|---|--:|", *rows])
        blocks += _folded(counted(len(rows), "property", "properties"), [table])
    return "\n\n".join(blocks) + "\n"
