"""A run's report.html: one self-contained page, with no script."""

from html import escape

from .. import errors
from . import page, timeline
from .changes import counted
from .story import Record, Story, label_of, summary_of

_STYLE = """
:root { color-scheme: light dark; --line: #8885; --bad: #d32f2f; --good: #2e7d32; --doubt: #b26a00; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 1.5rem auto; padding: 0 1rem;
  overflow-wrap: anywhere; }
header { border-left: .4rem solid var(--doubt); padding: .1rem 1rem; background: #8881; }
header.passed { border-color: var(--good); } header.failed { border-color: var(--bad); }
h1 { font-size: 1.5rem; line-height: 1.25; margin: .6rem 0; } h2 { font-size: 1.1rem; margin: 1.3rem 0 .4rem; }
header p { margin: .4rem 0; } .quiet { opacity: .7; } progress { width: 100%; }
summary { cursor: pointer; } .fold { margin-top: 1.5rem; } .fold > summary { font-weight: 600; font-size: 1.1rem; }
.finding { border-top: 1px solid var(--line); padding: .45rem 0; }
.finding b { font-family: ui-monospace, monospace; margin-right: .4rem; }
pre { white-space: pre-wrap; background: #8881; padding: .6rem; font-size: .85rem; } pre.command { user-select: all; }
svg { max-width: 100%; } rect { fill: #8883; } rect.wrong { fill: var(--bad); }
table { border-collapse: collapse; width: 100%; } th, td { text-align: left; padding: .2rem .5rem; }
.properties td { border-top: 1px solid var(--line); } .properties td + td, th { white-space: nowrap; }
.timeline { font-size: .85rem; } .timeline td:first-child { white-space: nowrap; width: 1%; }
.timeline .lane { width: 1%; padding: 0 .3rem; text-align: center; font-size: 1.1rem;
  background: linear-gradient(var(--line) 0 0) center / 2px 100% no-repeat; }
.timeline tr.fails { background: #d32f2f26; } .timeline tr.apart td { border-top: 1px solid var(--line); }
"""
_ENDINGS = {errors.CONFORMS: "passed", errors.FINDING: "failed"}
_SECONDS_BETWEEN_RELOADS = 10


def _block(lines: list[str], kind: str = "") -> str:
    return f'<pre class="{kind}">{escape(chr(10).join(lines))}</pre>' if any(lines) else ""


def _fold(heading: str, content: str, kind: str = "", is_open: bool = False) -> str:
    opening = f'<details class="{kind}"{" open" * is_open}>'
    return f"{opening}<summary>{heading}</summary>{content}</details>" if content else ""


def _timeline(moments: list[Record]) -> str:
    if not moments:
        return ""
    lanes = sorted({lane for moment in moments for lane in moment["lanes"]})
    head = "".join(
        f"<th>{escape(lane.removeprefix('adapter ').removesuffix(' model'))}</th>" for lane in lanes
    )
    rows = []
    for moment in moments:
        mark = "●" if moment["is_request"] else "◆" if moment["lanes"] == [timeline.SERVER] else "■"
        marks = "".join(f'<td class="lane">{mark * (lane in moment["lanes"])}</td>' for lane in lanes)
        is_apart = moment["when"] in ("", "once idle")
        when = "" if is_apart else f'<span class="quiet">{escape(moment["when"])}:</span> '
        rows.append(
            f'<tr class="{"fails " * moment["fails"]}{"apart" * is_apart}"><td>{moment["step"]}</td>{marks}'
            f"<td>{when}{escape(moment['text'])}{' <strong>← fails here</strong>' * moment['fails']}</td></tr>"
        )
    return (
        f'<table class="timeline"><tr><th>Step</th>{head}<th></th></tr>{"".join(rows)}</table><p class="quiet">'
        "Time runs down. ● a request, ■ a load or an unload, ◆ another call. Calls between two lines overlap.</p>"
    )


def _finding(story: Story, found: Record, is_open: bool) -> str:
    moments, cause = found["timeline"], found["cause"]
    set_up = [
        line for line in found["description"] if not (moments and line.startswith(("step ", "from step ")))
    ]
    remarks = [f"On the base: {found['on_base']}"] if found["on_base"] else []
    remarks += [f"Cause: {cause['function']} in {cause['file']}"] if cause else []
    content = (
        _block(set_up),
        _timeline(moments),
        _block([found["message"], *remarks]),
        page.picture(found["picture"]),
        _block([story.replay(found)], "command"),
        _fold("What SGLang warned of", _block(found["warnings"])),
        _fold("Traceback", _block([found["trace"]])),
        _fold("The case file", _block([(story.folder / found["case"]).read_text(encoding="utf-8")])),
    )
    heading = f"<b>{escape(label_of(found))}</b> {escape(summary_of(found))}"
    return _fold(heading, "".join(content), "finding", is_open)


def _groups(story: Story, groups: dict[str, list[Record]], opens_first: bool) -> str:
    first = next((findings[0] for findings in groups.values()), None) if opens_first else None
    return "".join(
        f"<h2>{effect.capitalize()} ({len(findings)})</h2>"
        + "".join(_finding(story, found, found is first) for found in findings)
        for effect, findings in groups.items()
    )


def _header(story: Story) -> str:
    report, total = story.report, len(story.properties)
    done = total - len(report["unfinished"])
    progress = (
        f'<p>{done} of {total} properties are done.</p><progress max="{total}" value="{done}"></progress>'
    )
    settings = f"{story.title}, on {report['device']}, {report['profile']}, seed {report['seed']}"
    return (
        f'<header class="{_ENDINGS.get(report["exit_code"], "")}"><h1>{escape(report["verdict"])}</h1>'
        f"{''.join(f'<p>{escape(note)}</p>' for note in story.notes)}{progress * bool(story.is_running and total)}"
        f'<p class="quiet">{escape(settings)}</p></header>'
    )


def as_html(story: Story) -> str:
    allowed = story.by_effect(allowed=True)
    rows = [
        f"<tr><td>{escape(name)}</td><td>{verdict}</td><td>{n}</td></tr>"
        for name, verdict, n in story.properties
    ]
    table = f'<table class="properties"><tr><th>Property</th><th>Verdict</th><th>Cases</th></tr>{"".join(rows)}</table>'
    reload = f'<meta http-equiv="refresh" content="{_SECONDS_BETWEEN_RELOADS}">' * story.is_running
    known = counted(sum(map(len, allowed.values())), "known or inherited finding")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"{reload}<title>{escape(story.title)}</title><style>{_STYLE}</style>{_header(story)}"
        f"{_groups(story, story.by_effect(allowed=False), opens_first=True)}"
        f"{_fold(known, _groups(story, allowed, opens_first=False), 'fold')}"
        f"{_fold(counted(len(rows), 'property', 'properties'), table * bool(rows), 'fold')}</html>\n"
    )
