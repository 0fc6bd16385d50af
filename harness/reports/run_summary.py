"""A run's summary.md, for a job's summary or a comment on a pull request."""

from collections.abc import Iterator

from .changes import counted
from .story import Record, Story, label_of, summary_of
from .tables import markdown_text


def _groups(groups: dict[str, list[Record]]) -> Iterator[str]:
    for effect, findings in groups.items():
        yield f"### {effect.capitalize()}"
        yield "\n".join(
            f"- **{markdown_text(label_of(found))}**: {markdown_text(summary_of(found))} ({found['case']})"
            for found in findings
        )


def _folded(heading: str, blocks: list[str]) -> list[str]:
    return [f"<details><summary>{heading}</summary>", *blocks, "</details>"]


def as_markdown(story: Story) -> str:
    blocks = [f"**{markdown_text(story.report['verdict'])}**", *map(markdown_text, story.notes)]
    blocks += _groups(story.by_effect(allowed=False))
    if allowed := story.by_effect(allowed=True):
        count = counted(sum(map(len, allowed.values())), "known or inherited finding")
        blocks += _folded(count, list(_groups(allowed)))
    if rows := [
        f"| {markdown_text(name)} | {verdict} | {cases} |" for name, verdict, cases in story.properties
    ]:
        table = "\n".join(["| Property | Verdict | Cases |", "|---|---|--:|", *rows])
        blocks += _folded(counted(len(rows), "property", "properties"), [table])
    return "\n\n".join(blocks) + "\n"
