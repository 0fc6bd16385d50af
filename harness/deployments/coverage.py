"""What a launch has that no trial runs, and what the known findings say about that."""

from collections.abc import Iterator

from ...cases import launch_facts, launches
from ...cases.facts import holds
from ...cases.launches import LAYOUT, flag, parsed
from ..known import Entry
from .examination import Examination
from .trials import layout_text


def _is_run_as_given(name: str, examination: Examination) -> bool:
    main, value = examination.main, examination.planner.command.values[name]
    if "cuda_graph" in name:
        # A twin runs eagerly, as these flags ask.
        switches_off = value == "disabled" or (name.startswith("disable") and name.endswith("cuda_graph"))
        return switches_off or examination.resolved.get("graphs") == []
    if main and name in (*LAYOUT, "moe_runner_backend") and value not in (None, "auto", 1):
        return bool(flag(main.case, name) == value)
    return launches.is_tested(name)


def flags_run(examination: Examination) -> set[str]:
    return {name for name in examination.planner.command.values if _is_run_as_given(name, examination)}


def differences(examination: Examination) -> Iterator[str]:
    """What was started otherwise than the command says."""
    planner = examination.planner
    if planner.completes_the_command:
        yield "LoRA switched on"
    if not planner.files.adapters[0].folder:
        yield "generated adapters"
    if planner.pins:
        yield "each adapter loaded with pinned=True, without which SGLang declines it"
    if examination.started and examination.started.difference:
        yield examination.started.difference


def doubts(examination: Examination) -> Iterator[str]:
    """These flags give the experts other numbers or other tokens, and the twin that serves does without them."""
    command = examination.planner.command
    if any(wrapper.top_k for wrapper in examination.wrappers):
        for name in (*launches.OF_EXPERTS, "enable_eplb"):
            if command.values.get(name) not in (None, False, "none") and (name, command.values[name]) != (
                "moe_dp_size",
                1,
            ):
                yield f"no twin can serve LoRA on the experts under {command.typed[name]}"


def gaps(examination: Examination) -> Iterator[str]:
    """What was not tested, besides flags."""
    planner, resolved, main = examination.planner, examination.resolved, examination.main
    if resolved.get("quantization"):
        yield f"values on {resolved['quantization']} base weights"
    if resolved.get("graphs"):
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
        if (planner.command.values.keys() - flags_run(examination)) & {*LAYOUT}:
            yield f"values at more than {layout_text(main.case)}"
        if "vision_config" in parsed(main.case.config) and not main.case.image:
            yield "images"
    yield from planner.files.untested
    yield from planner.command.untested_variables


def needing(further: set[str], examination: Examination, entries: list[Entry]) -> list[Entry]:
    """The entries whose condition would hold if these facts did too."""
    if not (main := examination.main):
        return []
    return [
        entry
        for entry in entries
        if further & {*entry.when} and all(fact in further or holds(fact, main.case) for fact in entry.when)
    ]


def on_record_for_the_command(examination: Examination, entries: list[Entry]) -> list[Entry]:
    """No twin has graphs, several tokenizer workers or an adapter that starves, but an entry's pinned case does."""
    planner = examination.planner
    has = {
        "graph": "decode" in examination.resolved.get("graphs", ()),
        "verify": planner.command.values.get("speculative_algorithm"),
        "drains-by-two-clocks": examination.started
        and holds("drains-by-two-clocks", examination.started.case),
        "decode-server": planner.command.values.get("disaggregation_mode") == "decode",
        "more-adapters-than-slots": planner.is_late
        or len(planner.command.adapters) >= planner.command.values.get("max_device_loras", 8),
        "tokenizer-workers": planner.is_late and planner.command.values.get("tokenizer_worker_num", 1) > 1,
    }
    return needing({fact for fact, value in has.items() if value}, examination, entries)


def on_record_for_other_paths(examination: Examination, entries: list[Entry]) -> Iterator[tuple[str, Entry]]:
    """The entries for what a client may do, and no twin can. The first fact of each path is what sets it apart."""
    planner, paths = examination.planner, dict[str, tuple[str, ...]]()
    values = planner.command.values
    if examination.resolved.get("quantization") == "fp8" and any(
        ".layers." in wrapper.name and not wrapper.top_k for wrapper in examination.wrappers
    ):
        paths["an update of FP8 weights"] = ("wrapped-8-bit-layers", "weight-update")
    if values.get("tokenizer_worker_num", 1) > 1 and not planner.is_late:
        paths["a late load"] = ("tokenizer-workers",)
    if values.get("pp_size", 1) > 1:
        paths["a late load that is refused"] = ("pp",)
    if values.get("enable_lora_overlap_loading"):
        paths["an unload"] = ("overlap-loading",)
    if values.get("enable_streaming_session"):
        paths["a session that changes its adapter"] = ("streaming-session", "session-changes-adapter")
    for path, facts in paths.items():
        yield from ((path, e) for e in needing({*facts}, examination, entries) if facts[0] in e.when)
