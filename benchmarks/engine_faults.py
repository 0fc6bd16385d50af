"""Puts faults into the scheduler, the registry, the tokenizer manager and the cache keys of the pinned release.

Each gets the engine chapter's `ci` cases, a case of each property in turn, until one shows a failure that the
release itself lacks. Pinned cases are not run.

python benchmarks/engine_faults.py [FAULT ...]
"""

import contextlib
import itertools
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import ci_cases

from lora_conformance.cases.types import Case
from lora_conformance.harness import targets
from lora_conformance.harness.change.statements import scopes_of
from lora_conformance.harness.evaluate import Evaluator
from lora_conformance.harness.search.sameness import is_inherited
from lora_conformance.harness.workers.launcher import fork_server
from lora_conformance.harness.workers.messages import Hello, Swap

SCHEDULER, REGISTRY = "managers/scheduler.py", "lora/lora_registry.py"
TOKENIZER, CONTROL = "managers/tokenizer_manager.py", "managers/tokenizer_control_mixin.py"


class Fault(NamedTuple):
    file: str
    # The first `old` after the start of this function becomes `new`.
    function: str
    old: str
    new: str


FAULTS = {
    "chunk-not-counted": Fault(SCHEDULER, "_get_new_batch_prefill_raw", "running_loras.update(", "list("),
    "admitted-not-counted": Fault(SCHEDULER, "_get_new_batch_prefill_raw", "running_loras.add(", "str("),
    "running-not-counted": Fault(
        SCHEDULER, "_get_new_batch_prefill_raw", "running_reqs if not ", "running_reqs if "
    ),
    "admits-any-adapter": Fault(SCHEDULER, "can_schedule_lora_req", "} | running_loras", "}"),
    "overlap-forgets-running": Fault(
        SCHEDULER, "can_schedule_lora_req", "lora_id, running_loras", "lora_id, set()"
    ),
    "request-loses-adapter": Fault(SCHEDULER, "_handle_generate_request", "=recv_req.lora_id", "=None"),
    "pins-take-no-slot": Fault("lora/lora_manager.py", "validate_lora_batch", " - self.num_pinned_loras", ""),
    "drain-never-ends": Fault(
        "lora/lora_drainer.py", "update_draining_state", "del self.drained_adapter_to_drain[adapter]", "pass"
    ),
    "batch-order": Fault(
        "model_executor/forward_batch_info.py",
        "init_new",
        "lora_id for req in batch.reqs",
        "lora_id for req in batch.reqs[::-1]",
    ),
    "key-without-adapter": Fault("managers/req.py", "__init__", ") + lora_id", ")"),
    "key-only-if-none": Fault(
        "managers/req.py", "__init__", "lora_id is not None:", "lora_id is not None and extra_key is None:"
    ),
    "storage-key-without-adapter": Fault(
        "mem_cache/utils.py", "storage_namespace_seed", "extra_key is None and cache_salt is None", "True"
    ),
    "reload-keeps-id": Fault(
        CONTROL, "_load_lora_adapter_locked", "pinned=obj.pinned", "pinned=obj.pinned, lora_id=obj.lora_name"
    ),
    "unload-does-not-wait": Fault(
        CONTROL, "_unload_lora_adapter_locked", "await self.lora_registry.wait_for_unload(", "str("
    ),
    "unload-stays-pending": Fault(CONTROL, "_unload_lora_adapter_locked", "unloads.pop(", "unloads.get("),
    "reloads-older-weights": Fault(
        CONTROL,
        "_load_lora_adapter_locked",
        "cache[obj.lora_name] = new_adapter",
        "cache.setdefault(obj.lora_name, new_adapter)",
    ),
    "host-evicts-pinned": Fault(
        CONTROL, "_load_lora_adapter_locked", "exclude_pinned=True", "exclude_pinned=False"
    ),
    "eviction-still-listed": Fault(
        CONTROL, "_load_lora_adapter_locked", "loaded_adapters.pop(", "loaded_adapters.get("
    ),
    "failed-load-registered": Fault(CONTROL, "_load_lora_adapter_locked", "if result.success:", "if True:"),
    "abort-keeps-reference": Fault(TOKENIZER, "_handle_abort_req", "self._release_lora_once(", "str("),
    "failure-keeps-reference": Fault(
        TOKENIZER, "_release_req_states_on_failure", "self._release_lora_once(", "str("
    ),
    "batch-gets-first-adapter": Fault(TOKENIZER, "_resolve_lora_path", "obj.lora_id[i]", "obj.lora_id[0]"),
    "batch-counted-once": Fault(REGISTRY, "acquire", "for id in lora_ids", "for id in set(lora_ids)"),
    "request-does-not-refresh": Fault(
        REGISTRY, "get_unregistered_loras", "self._registry.move_to_end(", "str("
    ),
}


def with_fault(root: Path, fault: Fault, folder: str) -> Hello:
    """For workers that have the fault in their memory."""
    path = root / "sglang/srt" / fault.file
    text = path.read_text()
    start = text.index(fault.old, text.index(f"def {fault.function}("))
    Path(folder, "faulty.py").write_text(text[:start] + fault.new + text[start + len(fault.old) :])
    name = next(name for name in scopes_of("", text.encode()) if name.rpartition(".")[2] == fault.function)
    return Hello(swap=Swap(f"srt/{fault.file}", name, Path(folder, "faulty.py")))


def first_catch(faulty: Evaluator, release: Evaluator, cases: list[Case]) -> str | None:
    for number, case in enumerate(cases, 1):
        outcome = faulty.evaluate(case)
        if not outcome.failures:
            continue
        base = release.evaluate(case)
        for found in outcome.failures:
            if not is_inherited(found, outcome, base):
                on_release = [other.key for other in base.failures] or base.verdict
                return f"caught by case {number}, as {found.key}; on the release: {on_release}"
    return None


def main(names: list[str]) -> None:
    drawn = [list(cases) for name, cases in ci_cases.by_property(seed=0) if name.startswith("engine/")]
    cases = [case for turn in itertools.zip_longest(*drawn) for case in turn if case]
    target, caught = targets.resolve(str(targets.PINNED)), 0
    with (
        fork_server(target.root, "cpu") as home,
        contextlib.closing(Evaluator(target, "cpu", home)) as release,
    ):
        for name in names:
            with tempfile.TemporaryDirectory() as folder:
                hello = with_fault(target.root, FAULTS[name], folder)
                with contextlib.closing(Evaluator(target, "cpu", home, hello=hello)) as faulty:
                    catch = first_catch(faulty, release, cases)
            caught += bool(catch)
            print(f"{name}: {catch or 'missed'}", flush=True)
    print(f"{caught} of {len(names)} caught, by {len(cases)} cases")


if __name__ == "__main__":
    main(sys.argv[1:] or list(FAULTS))
