"""What `check` says about its faults and its tensors."""

from collections.abc import Iterator

from ...cases import launches
from ..known import Entry
from ..reports import text
from ..targets import Target
from .examination import Fault
from .tensor_statuses import Line

_MOST_NAMES = 12
_CONSEQUENCES = {
    "wrong-value": "the server will give wrong outputs, and say nothing",
    "dropped-weights": "the load will succeed, and these weights will do nothing",
    "wrong-shape": "a buffer has the wrong size, so the load will crash or lose rows",
    "wrong-state": "the server will lose track of its adapters or its layers",
    "out-of-bounds": "a kernel will reach outside its buffer, for wrong outputs or a crash",
    "crash": "the load or the first batch will crash",
    "hang": "the server will hang",
    "does-not-compile": "the first batch will fail to compile a kernel",
    "race": "the server may give wrong outputs now and then, and say nothing",
    "broken-import": "an import will fail",
    "refusal": "SGLang will turn this down",
}
# The settings of PEFT's that make it save tensors which are no LoRA matrices.
_SAVING = ("modules_to_save", "bias", "lora_bias", "trainable_token_indices")


def tensors(line: Line) -> str:
    rest = len(line.modules) - _MOST_NAMES
    names = ", ".join(line.modules[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")
    return f"{line.tensors:>8,} tensors {line.status}: {names}"


def about(entry: Entry, target: Target) -> list[str]:
    """Advice on flags comes only with a command that has passed."""
    lines = text.about(entry, target)
    is_about_flags = " --" in (entry.workaround or "")
    return [line for line in lines if not (is_about_flags and line.startswith("workaround: "))]


def fault(found: Fault, entries: list[Entry], target: Target) -> Iterator[str]:
    seen = found.diagnosis.failure
    yield f"{text.title(seen)}  {found.subject}, {found.trial.name}"
    if found.diagnosis.case != found.trial.case:
        yield "this shows once the cause of another finding is taken away"
    yield _CONSEQUENCES[seen.kind]
    yield from seen.message.split("\n")
    yield from text.logged(seen)
    if seen.kind == "dropped-weights":
        configs = [launches.parsed(a.config) for a in found.trial.case.adapters if launches.strays(a)]
        for name in (
            name for name in _SAVING if any(c.get(name) not in (None, False, "none", []) for c in configs)
        ):
            yield f"the adapter's config has {name}, which makes PEFT save more than LoRA matrices"
    for entry in entries:
        yield from about(entry, target)
    if not entries:
        yield "this is not a known finding"
