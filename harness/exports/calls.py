"""The part of a reproduction that calls the engine."""

from collections.abc import Iterator

from ...cases import events
from ...cases.adapter_files import adapter_name
from ...cases.types import Abort, Control, Event, Generate, Load, Timing, Unload, Update
from .scenario import Scenario
from .source import literal

_SECONDS_FOR_AN_ITERATION = 0.01
_SECONDS_FOR_A_HANG = 20
_MESSAGES = "sglang.srt.managers.io_struct"


class Calls:
    """Of calls that overlap, either order is right. So only those that run alone are judged."""

    def __init__(self, scenario: Scenario, hanging_step: int | None, may_be_refused: bool) -> None:
        self._scenario, self._hanging_step, self._may_be_refused = scenario, hanging_step, may_be_refused
        # By name: whose weights a request for it gets, and whether it is loaded now.
        early = [index for index, one in enumerate(scenario.adapters) if one.loaded == "at-start-up"]
        self._weights, self._loaded = {index: index for index in early}, set(early)
        self._version = 0
        self.overlaps = any(call.after != Timing() for call in scenario.calls)
        self.updates = any(isinstance(call, Update) for call in scenario.calls)
        prompts = [prompt for call in scenario.calls if isinstance(call, Generate) for prompt in call.prompts]
        self.has_cache_keys = any(prompt.cache_key != "none" for prompt in prompts)

    def _request(self, call: Generate) -> str:
        names = [None if prompt.adapter is None else adapter_name(prompt.adapter) for prompt in call.prompts]
        prompts = ", ".join(f"prompt({one.text}, {one.tokens})" for one in call.prompts)
        further = f", samples={call.samples}" * (call.samples > 1) + ", start=0" * call.scores_prompt
        first = call.prompts[0]
        if first.cache_key == "id" and first.key_of in self._loaded:
            registered = "engine.tokenizer_manager.lora_registry.get_all_adapters()"
            further += f", extra_key={registered}[{literal(adapter_name(first.key_of))}].lora_id"
        elif first.cache_key != "none":
            further += f', extra_key="key-{first.key_of}"'
        return f"request({literal(names)}, [{prompts}], {call.new_tokens}{further})"

    def _overlapping(self, step: int, call: Generate) -> str:
        if len(call.prompts) > 1 or call.samples > 1:
            rids = [f"request-{step}-{index}" for index in range(len(call.prompts))]
            return f"engine.async_generate(**{self._request(call)}, rid={literal(rids)})"
        # A batch of one would take the path for batches.
        (prompt,) = call.prompts
        name = literal(None if prompt.adapter is None else adapter_name(prompt.adapter))
        sampling = literal({"max_new_tokens": call.new_tokens, "ignore_eos": True})
        ids = f"prompt({prompt.text}, {prompt.tokens})"
        return f"engine.async_generate(input_ids={ids}, lora_path={name}, sampling_params={sampling})"

    def _generate(self, call: Generate) -> list[str]:
        asked = [prompt.adapter for prompt in call.prompts]
        context = self._scenario.flags.get("context_length")
        is_too_long = context and any(one.tokens + call.new_tokens >= context for one in call.prompts)
        if is_too_long or not {*asked} <= {None, *self._weights}:
            return ["with contextlib.suppress(ValueError):", f"    engine.generate(**{self._request(call)})"]
        self._loaded |= {one for one in asked if one is not None}
        if not self._scenario.compares_values:
            return [f"engine.generate(**{self._request(call)})"]
        meant = [None if one is None else adapter_name(self._weights[one]) for one in asked]
        version = f", version={self._version}" * bool(self._version)
        return [f"check(engine, {self._request(call)}, {literal(meant)}{version})"]

    def _load(self, call: Load, overlapping: bool) -> list[str]:
        adapter, slot = self._scenario.adapters[call.adapter], events.name_index(call)
        name, folder = literal(adapter_name(slot)), adapter_name(call.adapter)
        is_sound = not call.flaw and slot not in self._loaded
        if is_sound:
            self._weights[slot] = call.adapter
            self._loaded.add(slot)
        arguments = f"{name}, {literal('nowhere' if call.flaw else folder)}{', pinned=True' * adapter.pinned}"
        if overlapping:
            return [f"engine.async_load_lora_adapter({arguments})"]
        loading = f"engine.load_lora_adapter({arguments})"
        if adapter.loaded == "as-tensors":
            tensors = f'load_file("{folder}/adapter_model.safetensors")'
            config = f'json.load(open("{folder}/adapter_config.json"))'
            loading = f"engine.load_lora_adapter_from_tensors({name}, {tensors}, {config})"
        if is_sound and self._may_be_refused:
            return [f"if not {loading}.success:", "    return  # A clean refusal is a right answer too."]
        return [f"assert {'' if is_sound else 'not '}{loading}.success"] if not self.overlaps else [loading]

    def _control(self, call: Control) -> str:
        if call.action == "flush":
            return "engine.tokenizer_manager.flush_cache()"
        if call.action == "continue":
            return f"engine.tokenizer_manager.continue_generation({_MESSAGES}.ContinueGenerationReqInput())"
        mode = literal(call.action.removeprefix("pause-"))
        return f"engine.tokenizer_manager.pause_generation({_MESSAGES}.PauseGenerationReqInput(mode={mode}))"

    def _abort(self, step: int, call: Abort) -> list[str]:
        earlier = [n for n in reversed(range(step)) if isinstance(self._scenario.calls[n], Generate)]
        meant = earlier if call.back is None else earlier[call.back : call.back + 1]
        if call.hangs_up:
            cancels = (f"engine.loop.call_soon(call_{n}.cancel)" for n in meant if self._is_overlapped(n))
            return [f"{cancel}  # The client hangs up." for cancel in cancels]
        return ["engine.tokenizer_manager.abort_request(abort_all=True)"] * bool(meant)

    def _is_overlapped(self, step: int) -> bool:
        calls = self._scenario.calls
        is_paused = events.is_paused_after(calls[:step]) and isinstance(calls[step], Generate | Load | Unload)
        return is_paused or any(call.after != Timing() for call in calls[step : step + 2])

    def _lines(self, step: int, call: Event) -> list[str]:
        overlapping = self._is_overlapped(step)
        if isinstance(call, Abort):
            return self._abort(step, call)
        if isinstance(call, Update):
            self._version += 1
            return [f"update_weights(engine, version={self._version})"]
        if isinstance(call, Control):
            if call.action == "flush" and not overlapping:
                return ["engine.flush_cache()"]
            lines = [self._control(call)]
            if not overlapping:
                return [f"engine.loop.run_until_complete({lines[0]})"]
        elif isinstance(call, Generate):
            lines = [self._overlapping(step, call)] if overlapping else self._generate(call)
        elif isinstance(call, Load):
            lines = self._load(call, overlapping)
        else:
            self._loaded.discard(call.adapter)
            lines = [
                f"engine.{'async_' * overlapping}unload_lora_adapter({literal(adapter_name(call.adapter))})"
            ]
        return [f"call_{step} = engine.loop.create_task({lines[0]})"] if overlapping else lines

    def __iter__(self) -> Iterator[str]:
        running: list[str] = []
        calls = self._scenario.calls
        for step, call in enumerate(calls):
            if step == self._hanging_step:
                yield f"faulthandler.dump_traceback_later({_SECONDS_FOR_A_HANG}, exit=True)  # The next call hangs."
            if call.after.iterations:
                seconds = call.after.iterations * _SECONDS_FOR_AN_ITERATION
                yield f"engine.loop.run_until_complete(asyncio.sleep({seconds}))"
            for _ in range(call.after.turns):
                yield "engine.loop.stop(), engine.loop.run_forever()  # One turn of the event loop."
            lines = self._lines(step, call)
            yield from lines
            running += [f"call_{step}" for line in lines if line.startswith(f"call_{step} = ")]
            ends_here = all(later.after == Timing() for later in calls[step + 1 : step + 2])
            if running and ends_here and not events.is_paused_after(calls[: step + 1]):
                yield f"engine.loop.run_until_complete(asyncio.wait([{', '.join(running)}]))"
                running = []
