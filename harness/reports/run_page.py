"""A run's report.html: one self-contained page, with no script."""

from .. import errors
from . import timeline
from .changes import counted
from .page import PAGES
from .story import Record, Story, label_of, summary_of

_ENDINGS = {errors.CONFORMS: "passed", errors.FINDING: "failed"}


def _set_up(found: Record) -> list[str]:
    """The case's description, without the steps that its timeline shows."""
    in_the_timeline = ("step ", "from step ") if found["timeline"] else ()
    return [line for line in found["description"] if not line.startswith(in_the_timeline)]


def _remarks(found: Record) -> list[str]:
    lines = [found["message"]]
    if found["on_base"]:
        lines.append(f"On the base: {found['on_base']}")
    if cause := found["cause"]:
        lines.append(f"Cause: {cause['function']} in {cause['file']}")
    return lines


def as_html(story: Story) -> str:
    return PAGES.get_template("report.html").render(
        story=story,
        ending=_ENDINGS.get(story.report["exit_code"], ""),
        server_lane=timeline.SERVER,
        counted=counted,
        label_of=label_of,
        summary_of=summary_of,
        set_up=_set_up,
        remarks=_remarks,
    )
