"""Writes a case's scripts, runs them, and says that they reproduce only if they do."""

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...cases import launches, server_flags
from ...cases.checks.architectures import MOST_SERVING_RANKS
from ...cases.controls import without
from ...cases.deployment import Deployment
from ...cases.facts import holds
from ...cases.refusals import may_be_refused
from ...cases.types import (
    AlignmentCase,
    ArchitectureCase,
    Case,
    EngineCase,
    ImportsCase,
    MappingCase,
    ServerCase,
    ServingCase,
)
from ...models.derived.adapters import Unfit
from ...models.derived.matching import Foreign
from ...models.published import CannotBuild
from .. import errors
from ..evaluate import Evaluator
from ..known import Entry, KnownFindings
from ..known.on_target import KnownOnTarget
from ..reports.disk import write_together
from . import engine_script, function_scripts, issue, source, widening
from .calls import Calls
from .subject import Attempt, ScriptRun, Subject

_MOST_SECONDS = 600
# A shorter one could be in any output.
_SHORTEST_MESSAGE = 20
# By fact, why a script may not show what the suite does.
_OBSTACLES = {
    "graph": "the fault needs CUDA graphs, which run with --device cuda, and the right batches in them",
    "quantized": "the fault may need quantized base weights, and the script's are plain",
    "automatic-moe-runner": "the fault needs a card for which SGLang picks that runner",
    "far-token": "the fault needs a batch of tens of thousands of tokens",
    "packed-weights": "the fault may need quantized base weights, and the script's are plain",
    "far-slot": "the fault needs a pool past element 2^31, whose earlier slots are all taken",
    "tokenizer-workers": "the fault needs the HTTP server, with several tokenizer workers",
    "drains-by-two-clocks": "the fault needs two ranks to read their clocks on either side of the threshold",
    "image": "the fault may need an image, and the script sends none",
}
_FEATURE_BEHIND = {"copies-end-apart": "overlap-loading", "drains-by-two-clocks": "drainer"}


class Variant(NamedTuple):
    """One way to write a case as a script."""

    case: Case
    dtype: str | None = None
    compares_values: bool = True


def examine(case: Case, known: KnownFindings, judge: Evaluator) -> Subject:
    target = KnownOnTarget(known, judge)
    outcome = target.outcome(case)
    if outcome.verdict in ("absent", "error"):
        raise errors.CannotTest(f"cannot run the case: {errors.one_line(outcome.reason)}")
    found = next(iter(outcome.faults), None)
    # Where the case passes, it can still be known as an entry's own.
    names = target.ids(case, found) if found else [name for name, own in known.pinned.items() if case in own]
    entry = known.entry(next(iter(names), None))
    relatives = [one for one in known.pinned[entry.id] if one != case] if entry else []
    flag_names = frozenset(judge.parse_flags([]).values)
    return Subject(case, found, entry, relatives, judge, flag_names)


def _deployment(subject: Subject, case: ServingCase | ArchitectureCase, without_lora: bool) -> Deployment:
    if isinstance(case, ArchitectureCase):
        return widening.of_architecture(case, without_lora)
    found, closing = subject.failure, 4 * len(case.adapters)
    if found and found.step is not None:
        # A rank may die just after its call has been answered, which only the next call shows.
        last = found.step + 1 if found.kind == "crash" else found.step
        closing = max(last + 1 - len(getattr(subject.case, "steps", ())), 0)
    return widening.of_serving(case, closing, without_lora)


def _without_the_cause(entry: Entry, case: Case) -> Case | None:
    """A script cannot make its ranks alike, so it does without the feature that tells them apart."""
    feature = _FEATURE_BEHIND.get(entry.control or "") if isinstance(case, EngineCase) else None
    return without(case, feature) if feature else entry.without_its_cause(case)


def script(subject: Subject, variant: Variant, is_control: bool = False) -> str | None:
    """The reproduction, or its control. A function's case has none unless its known finding does."""
    case, heading = variant.case, source.heading(subject.title, is_control)
    controlled = _without_the_cause(subject.entry, case) if is_control and subject.entry else None
    case, without_lora = controlled or case, is_control and not controlled
    assert not isinstance(case, ServerCase)
    if isinstance(case, ImportsCase):
        raise CannotBuild("it runs no code, and its message says all there is")
    if isinstance(case, MappingCase | AlignmentCase):
        return None if without_lora else function_scripts.text(case, heading)
    deployment, found = _deployment(subject, case, without_lora), subject.failure
    if deployment.flags.get("tp_size", 1) > MOST_SERVING_RANKS:
        raise CannotBuild(f"an engine of more than {MOST_SERVING_RANKS} ranks")
    if variant.dtype:
        deployment = dataclasses.replace(deployment, flags=deployment.flags | {"dtype": variant.dtype})
    hangs = found and found.kind == "hang" and case == subject.case and not is_control
    hanging_step = found.step if found and hangs else None
    calls = Calls(deployment, hanging_step, may_be_refused(variant.case), variant.compares_values)
    saved = server_flags.as_saved(case) if isinstance(case, ArchitectureCase) and not without_lora else {}
    return engine_script.text(deployment, calls, saved, subject.flag_names, heading)


def _run(subject: Subject, name: str, text: str) -> ScriptRun:
    print(f"running {name} ...", end="", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        path, output = Path(folder, name), Path(folder, "output")
        path.write_text(text, encoding="utf-8")
        code = subject.judge.run_script(path, output, _MOST_SECONDS)
        told = (
            output.read_text(errors="replace")
            .replace(f"{folder}/", "")
            .replace(f"{subject.target.root}/", "")
        )
    print(" passes" if code == 0 else " fails", flush=True)
    return ScriptRun(text, code, told)


def _shows_the_fault(subject: Subject, run: ScriptRun) -> bool:
    """A script can also fail for a reason of its own."""
    found = subject.failure
    if found is None or run.exit_code is None:
        return False
    if found.kind == "hang":
        return "Timeout (" in run.output or "RanksDisagree" in run.output
    if found.kind in ("wrong-value", "dropped-weights") and not found.locus.exception:
        return ("expected" in run.output and "AssertionError" in run.output) or "OutOfBounds" in run.output
    locus = found.locus
    raises_alike = (locus.exception or locus.kernel or "Error") in run.output and locus.function in run.output
    # SGLang may pass the message on in another exception. Where the case is refused, its tensors may be dropped.
    message = found.message.partition(" (in ")[0].rpartition(": ")[2]
    return (
        raises_alike
        or (len(message) > _SHORTEST_MESSAGE and message in run.output)
        or "logprobs differ" in run.output
    )


def _attempt(subject: Subject, variant: Variant) -> Attempt:
    case = variant.case
    if case != subject.case:
        subject = dataclasses.replace(subject, failure=next(iter(subject.judge.evaluate(case).faults), None))
    repro_script, control_script = script(subject, variant), script(subject, variant, is_control=True)
    assert repro_script
    repro, doubt = _run(subject, "repro.py", repro_script), None
    if repro.exit_code == 0:
        doubt = "repro.py passes" if subject.failure else f"the case does not fail on {subject.target.name}"
    elif not _shows_the_fault(subject, repro):
        doubt = "repro.py fails, but not as the case does"
    if control_script is None:
        return Attempt(case, repro, None, doubt)
    control = ScriptRun(control_script, None, "") if doubt else _run(subject, "control.py", control_script)
    return Attempt(
        case, repro, control, doubt or ("control.py fails too" if control.exit_code != 0 else None)
    )


def _variants(subject: Subject) -> Iterator[Variant]:
    """Not every kernel of an ordinary installation takes float32, so float16 comes first."""
    for case in (subject.case, *subject.relatives):
        if isinstance(case, ArchitectureCase) and launches.flag(case, "lora_backend") == "torch_native":
            # That backend is drawn for its speed on a CPU, and has faults of its own.
            yield Variant(launches.with_flags(case, lora_backend="triton"), "float16")
        if holds("dtype=float32", case) and not (subject.entry and "dtype=float32" in subject.entry.when):
            yield Variant(case, "float16")
        yield Variant(case)
    if isinstance(subject.case, ArchitectureCase) and not holds("dtype=float32", subject.case):
        # In half precision, a router with many experts may pick other ones than transformers' does.
        yield Variant(subject.case, "float32")
    if subject.failure and subject.failure.kind not in ("wrong-value", "dropped-weights"):
        yield Variant(subject.case, compares_values=False)


def export(subject: Subject, folder: Path) -> tuple[bool, str]:
    """Returns whether the script reproduces the fault, and a line that says so."""
    attempts: list[Attempt] = []
    obstacle = next((why for fact, why in _OBSTACLES.items() if holds(fact, subject.case)), None)
    if subject.failure and subject.failure.kind == "race":
        obstacle = "a race changes a value only on a GPU, and not every time"
    try:
        for variant in _variants(subject):
            attempts.append(_attempt(subject, variant))
            if not attempts[-1].doubt or not subject.failure or obstacle:
                break
    except (CannotBuild, Foreign, Unfit) as reason:
        if not attempts:
            raise errors.CannotTest(f"cannot write a script for this case: {reason}") from None
    kept = next((attempt for attempt in attempts if not attempt.doubt), attempts[0])
    if kept.doubt and obstacle and subject.failure:
        kept = dataclasses.replace(kept, doubt=f"{kept.doubt}; {obstacle}")
    texts = {"repro.py": kept.repro.script, "issue.md": issue.text(subject, kept)}
    (folder / "control.py").unlink(missing_ok=True)
    if kept.control:
        texts["control.py"] = kept.control.script
    write_together({folder / name: text.encode() for name, text in texts.items()})
    written = f"wrote {', '.join(sorted(texts))} to {folder}"
    if kept.doubt:
        return False, f"DOES NOT REPRODUCE: {kept.doubt}; {written}"
    return True, f"REPRODUCES on {subject.target.name}, {subject.judge.device}; {written}"
