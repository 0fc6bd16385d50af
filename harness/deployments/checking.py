"""One run of `check`: what it prints, in order, and what it puts into the report."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...cases import launches
from ...cases.types import Case
from ...models.derived import configs
from ...models.published import CannotBuild, PublishedConfig
from .. import errors, interrupts
from ..errors import say
from ..evaluate import Evaluator
from ..known.on_target import KnownOnTarget
from ..reports import text
from ..reports.folder import ReportFolder, Run
from ..search.results import Finding, PropertyResult
from ..search.verdicts import Verdicts
from . import coverage, given_files, secrets, wording
from .adapter_folder import AdapterFolder
from .answer import Answer, Examiner
from .command import Command
from .examination import Examination, Fault
from .repairs import Repair, repairs_of
from .substitutes import Substitute
from .trials import Loading


@dataclass
class CheckRun:
    judge: Evaluator
    run: Run
    folder: ReportFolder
    gpu: str
    strict: bool
    loading: Loading

    @contextlib.contextmanager
    def _progress(self, name: str) -> Iterator[Callable[[PropertyResult], None]]:
        def tell(result: PropertyResult) -> None:
            titles = (finding.known or text.title(finding.failure) for finding in result.findings)
            reason = errors.one_line(result.error or ", ".join(titles) or next(iter(result.reasons), ""))
            print(
                f" {result.verdict}, {time.monotonic() - start:.0f} s" + (f": {reason}" if reason else ""),
                end="",
            )

        self.folder.publish(self.run)
        start = time.monotonic()
        print(f"  {errors.printable(name)} ...", end="", flush=True)
        try:
            yield tell
        finally:
            print(flush=True)

    def _begin(self, examination: Examination) -> None:
        self.run.results, planner = examination.results, examination.planner
        model = planner.files.model
        layers = len(model.whole.layer_kinds)
        if planner.pins and not self.loading.pins:
            say("SGLang declines the adapters unpinned, so they are pinned")
            return
        say(f"{self.judge.target.name}: {configs.architecture_of(model.config)}, {layers} layers")
        if planner.completes_the_command:
            say("  the flags leave LoRA off, so the adapters are loaded as by --lora-paths")

    def _replay(self, case: Case, device: str = "cpu") -> str:
        path = self.folder.path / self.folder.save(case)
        return f"replay: {text.replay_command(path, self.judge.target.spec, device)}"

    def _lines_of(self, fault: Fault) -> list[str]:
        entries = [entry for entry in self.run.known.entries if entry.id in fault.diagnosis.ids]
        return [*wording.fault(fault, entries, self.judge.target), self._replay(fault.finding.case)]

    def _account_for_tensors(self, examination: Examination) -> dict[str, Any]:
        for given in examination.planner.files.adapters:
            notes = [f"note: {note}" for note in (given.folder.notes if given.folder else ())]
            if given.others:
                notes.append(f"note: SGLang takes {given.others.file} for a part of the adapter")
            say()
            say(
                f"adapter: {given.name}",
                *notes,
                *map(wording.tensors, examination.statuses[given.name].lines()),
            )
        return {
            name: list(map(dataclasses.asdict, own.lines())) for name, own in examination.statuses.items()
        }

    def _show_substitute(self, one: Substitute, case: Case) -> None:
        about = wording.about(one.entry, self.judge.target) if one.entry else ["this is not a known finding"]
        if found := one.failure:
            name = one.entry.id if one.entry else None
            finding = Finding(case, found, name, standing="known" if name else "new")
            self.run.results.append(
                PropertyResult(one.trait, "known" if name else "finding", 1, findings=[finding])
            )
            say(
                f"{text.title(found)}  {one.trait}, and a small case that does so fails",
                *about,
                self._replay(case),
            )
        else:
            say(f"ON RECORD  {one.trait}; only a GPU can run its case", *about, self._replay(case, "cuda"))

    def _show_faults(self, answer: Answer) -> None:
        for fault in answer.examination.faults.values():
            say()
            say(*self._lines_of(fault))
        for one in answer.substitutes:
            if one.case:
                say()
                self._show_substitute(one, one.case)

    def _warn(self, examination: Examination, target: KnownOnTarget) -> list[dict[str, Any]]:
        warnings: list[tuple[str, str | None, list[str]]] = []
        for path, faults, outcome in examination.on_other_paths():
            warnings += [(path, fault.finding.known, self._lines_of(fault)) for fault in faults]
            if outcome.refusal and not faults:
                warnings.append((path, None, [f"SGLang declines it: {outcome.reason}"]))
        for path, entry in coverage.on_record_for_other_paths(examination, target.entries):
            if target.state(entry) == "present":
                case = target.known.pinned[entry.id][0]
                warnings.append(
                    (path, entry.id, [*wording.about(entry, self.judge.target), self._replay(case)])
                )
        for path, _, lines in warnings:
            say()
            say(f"warning: {path} would go wrong", *lines)
        return [{"path": path, "known": name, "text": lines} for path, name, lines in warnings]

    def _tell_what_passed(self, passing: Command, repairs: Sequence[Repair] = ()) -> None:
        hides = f", with your secrets in place of {secrets.HIDDEN}" if secrets.HIDDEN in passing.text else ""
        say()
        if repairs:
            say("the repaired form has passed. This writes it:", *(one.command for one in repairs))
        if passing.text:
            say(f"this has passed{' with it' if repairs else ''}{hides}:", passing.text)

    def _advise(self, examiner: Examiner, answer: Answer, model: str) -> dict[str, Any]:
        """Looks for other flags, and for another form of the adapters. Returns the report's fields."""

        def announce(changes: str) -> None:
            say()
            say(f"trying a workaround: {changes}")

        asked, repairs = answer.examination.planner.command, list[Repair]()
        passing = None if answer.verdict[1] == errors.CONFORMS else examiner.way_out(answer, announce)
        if passing:
            self._tell_what_passed(passing)
        if answer.verdict[0].startswith(("FAIL", "REFUSED")) and (
            tried := repairs_of(examiner, asked, model)
        ):
            announce("the adapters as `repair` writes them")
            again = tried.examiner.answer(tried.command, is_a_workaround=True)
            if again.verdict[1] == errors.CONFORMS:
                mended: Command | None = tried.command
            else:
                mended = None if passing else tried.examiner.way_out(again, announce)
            if mended:
                passing, repairs = mended, tried.repairs
                self._tell_what_passed(passing, repairs)
        return {
            "has_workaround": bool(passing),
            "passing_command": passing.text if passing else None,
            "passing_changes": passing.changes_from(asked) if passing else None,
            "repairs": [one._asdict() for one in repairs],
        }

    def carry_out(
        self,
        config: PublishedConfig,
        folders: list[AdapterFolder],
        asked: Command,
        overridden: set[str],
        model: str,
    ) -> str:
        """Returns the last line. `model` is as the user named it."""
        target = KnownOnTarget(self.run.known, self.judge)
        given = given_files.read(config, folders, asked, self.judge)
        examiner = Examiner(
            given, Verdicts(target), self.gpu, self.run.seed, self.loading, self._progress, self._begin
        )
        try:
            answer = examiner.answer(asked)
        except CannotBuild as error:
            raise errors.CannotTest(f"the suite cannot build a twin of {config.path}: {error}") from None
        examination, (verdict, code) = answer.examination, answer.verdict
        warnings = self._warn(examination, target)
        flags = asked.sorted_flags(overridden, coverage.flags_run(examination))
        resolved = {name: examination.resolved[name] for name in launches.DECIDED if examination.resolved}
        say()
        say(
            "flags",
            *(f"{label}: {', '.join(names)}" for label, names in flags.items() if names),
            *([f"SGLang resolves: {' '.join(f'{k}={v}' for k, v in resolved.items())}"] if resolved else []),
        )
        tensors = self._account_for_tensors(examination)
        self._show_faults(answer)
        advice = self._advise(examiner, answer, model)
        interrupts.hold()
        untested = [*coverage.gaps(examination), *flags["untested"]]
        if untested and self.strict and code == errors.CONFORMS:
            verdict, code = "COULD NOT TEST: what was run agrees with the reference", errors.CANNOT_TEST
        if differences := list(coverage.differences(examination)):
            verdict += f"; started with: {', '.join(differences)}"
        if untested and not verdict.startswith("REFUSED"):
            verdict += f"; not tested: {', '.join(untested)}"
        self.run.exit_code = code
        self.run.extra["check"] = {
            "verdict": verdict,
            "verdict_word": verdict.partition(":")[0],
            "flags": flags,
            "tensors": tensors,
            "resolved": resolved,
            "differences": differences,
            "untested": untested,
            "warnings": warnings,
            **advice,
        }
        return verdict
