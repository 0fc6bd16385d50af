"""What a launch has that no trial runs, and what the known findings say about that."""

from collections.abc import Iterator

from ...cases import launch_facts
from ...cases.facts import holds
from ...cases.launches import LAYOUT, flag, parsed
from ..known import Entry
from .examination import Examination
from .trials import layout_text


def _uses_graphs(examination: Examination) -> bool:
    values = examination.planner.launch.values
    switched_off = ("disable_cuda_graph", "disable_decode_cuda_graph")
    return not any(map(values.get, switched_off)) and values.get("cuda_graph_backend_decode") != "disabled"


def flags_not_run(examination: Examination) -> set[str]:
    """Those that have another value in the trial of the values."""
    main, values = examination.main, examination.planner.launch.values
    compared = [name for name in (*LAYOUT, "moe_runner_backend") if values.get(name) not in (None, "auto", 1)]
    return {name for name in compared if main and flag(main.case, name) != values[name]}


def gaps(examination: Examination) -> Iterator[str]:
    """Besides flags."""
    planner, resolved, main = examination.planner, examination.resolved, examination.main
    if resolved.get("quantization"):
        yield f"{resolved['quantization']} base weights"
    if _uses_graphs(examination):
        yield "CUDA graphs"
    if any(trial is main and outcome.verdict == "absent" for trial, outcome in examination.setbacks):
        yield "the values"
    elif main:
        runner = resolved["moe_runner_backend"]
        if launch_facts.OF_CASES["experts"](main.case) and runner not in (
            "auto",
            flag(main.case, "moe_runner_backend"),
        ):
            yield f"the MoE runner {runner}"
        if flags_not_run(examination) & {*LAYOUT}:
            yield f"values at more than {layout_text(main.case)}"
        if "vision_config" in parsed(main.case.config) and not main.case.image:
            yield "images"
    yield from planner.deployment.untested
    yield from planner.launch.variables


def _needing(further: set[str], examination: Examination, entries: list[Entry]) -> list[Entry]:
    """The entries whose condition would hold if these facts did too."""
    if not (main := examination.main):
        return []
    return [
        entry
        for entry in entries
        if further & {*entry.when} and all(fact in further or holds(fact, main.case) for fact in entry.when)
    ]


def on_record_for_the_launch(examination: Examination, entries: list[Entry]) -> list[Entry]:
    """No twin runs graphs or several tokenizer workers, but an entry's pinned case does."""
    planner = examination.planner
    has = {
        "graph": _uses_graphs(examination),
        "verify": planner.launch.values.get("speculative_algorithm"),
        "tokenizer-workers": planner.is_late and planner.launch.values.get("tokenizer_worker_num", 1) > 1,
    }
    return _needing({fact for fact, value in has.items() if value}, examination, entries)


def on_record_for_other_paths(examination: Examination, entries: list[Entry]) -> Iterator[tuple[str, Entry]]:
    planner = examination.planner
    paths = {"weight-update": "a weight update"}
    if planner.launch.values.get("tokenizer_worker_num", 1) > 1 and not planner.is_late:
        paths["tokenizer-workers"] = "a late load"
    if planner.launch.values.get("pp_size", 1) > 1:
        paths["pp"] = "a late load that is refused"
    for fact, path in paths.items():
        yield from ((path, entry) for entry in _needing({fact}, examination, entries))
