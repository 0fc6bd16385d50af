"""The part of a reproduction that calls the engine, through the functions of `templates/engine.py`."""

from collections.abc import Iterator

from ...cases import events
from ...cases.adapter_files import adapter_name
from ...cases.deployment import Deployment
from ...cases.engine_facts import room_for_a_request
from ...cases.types import Abort, Control, Event, EveryRoute, Generate, Load, Memory, TimedUpdate, Timing
from ...models.published import CannotBuild
from .source import literal

_SECONDS_FOR_AN_ITERATION = 0.01


class Calls:
    """A script's calls. Where calls overlap, either order is right, so only those that run alone are judged."""

    def __init__(
        self, deployment: Deployment, hanging_step: int | None, may_be_refused: bool, compares_values: bool
    ) -> None:
        self._deployment, self._calls, self._hanging_step = deployment, deployment.calls, hanging_step
        self._may_be_refused, self._compares_values = may_be_refused, compares_values
        # By name: whose weights a request for it gets, and whether it is loaded now.
        early = [index for index, one in enumerate(deployment.adapters) if one.loaded == "at-start-up"]
        self._weights, self._loaded = {index: index for index in early}, set(early)
        self._version = 0
        # A decode server is told where each request's keys and values come from.
        hosts = {one["bootstrap_host"] for one in deployment.requests.values() if "bootstrap_host" in one}
        self._of_every_request = [f"bootstrap_host={literal(host)}" for host in hosts]

    def _name(self, adapter: int | None) -> str:
        return literal(None if adapter is None else self._deployment.name_of(adapter))

    def _request(self, call: Generate) -> str:
        arguments = [
            f"[{', '.join(self._name(one.adapter) for one in call.prompts)}]",
            f"[{', '.join(f'prompt({one.text}, {one.tokens})' for one in call.prompts)}]",
            f"new_tokens={call.new_tokens}",
            *self._of_every_request,
        ]
        if call.samples > 1:
            arguments.append(f"samples={call.samples}")
        if call.scores_prompt:
            arguments.append("logprob_start_len=0")
        first = call.prompts[0]
        if first.cache_key == "id" and first.key_of in self._loaded:
            arguments.append(f"extra_key=id_of(engine, {self._name(first.key_of)})")
        elif first.cache_key != "none":
            arguments.append(f'extra_key="key-{first.key_of}"')
        return f"request({', '.join(arguments)})"

    def _overlapping(self, step: int, call: Generate) -> str:
        if len(call.prompts) > 1 or call.samples > 1:
            rids = [f"request-{step}-{index}" for index in range(len(call.prompts))]
            return f"engine.async_generate(**{self._request(call)}, rid={literal(rids)})"
        # A batch of one would take the path for batches.
        (prompt,) = call.prompts
        sampling = literal({"max_new_tokens": call.new_tokens, "ignore_eos": True})
        ids, name = f"prompt({prompt.text}, {prompt.tokens})", self._name(prompt.adapter)
        fields = [f"input_ids={ids}", f"lora_path={name}", f"sampling_params={sampling}"]
        return f"engine.async_generate({', '.join(fields + self._of_every_request)})"

    def _is_too_long(self, call: Generate) -> bool:
        flags = self._deployment.flags
        if "context_length" not in flags:
            return False
        room = room_for_a_request(
            flags["context_length"], flags["max_total_tokens"], flags.get("page_size", 1)
        )
        return any(one.tokens + call.new_tokens > room for one in call.prompts)

    def _generate(self, call: Generate) -> list[str]:
        asked = [prompt.adapter for prompt in call.prompts]
        if self._is_too_long(call) or not {*asked} <= {None, *self._weights}:
            return [f"generate_or_be_refused(engine, {self._request(call)})"]
        self._loaded |= {one for one in asked if one is not None}
        has_key = call.prompts[0].cache_key != "none"
        answers = "generate_with_key(engine, asked)" if has_key else "engine.generate(**asked)"
        if call.in_session:
            answers = "take_turn(engine, session, asked)"
        meant = literal([None if one is None else adapter_name(self._weights[one]) for one in asked])
        version = f", version={self._version}" if self._version else ""
        check = f"check(asked, {answers}, {meant}{version})"
        return [f"asked = {self._request(call)}", check if self._compares_values else answers]

    def _overwrites(self, call: Load) -> bool:
        return self._deployment.folder_for_each_name and not call.flaw

    def _load(self, call: Load, overlapping: bool) -> list[str]:
        adapter, slot = self._deployment.adapters[call.adapter], events.name_index(call)
        is_sound = not call.flaw and slot not in self._loaded
        if is_sound:
            self._weights[slot] = call.adapter
            self._loaded.add(slot)
        folder = adapter_name(slot if self._overwrites(call) else call.adapter)
        arguments = f"{self._name(slot)}, {literal('nowhere' if call.flaw else folder)}"
        if adapter.pinned:
            arguments += ", pinned=True"
        if overlapping:
            return [f"engine.async_load_lora_adapter({arguments})"]
        loading = f"engine.load_lora_adapter({arguments})"
        if adapter.loaded == "as-tensors" and not call.flaw:
            loading = f"load_from_tensors(engine, {arguments})"
        if is_sound and self._may_be_refused:
            return [f"if not {loading}.success:", "    return  # A clean refusal is a right answer too."]
        if any(other.after != Timing() for other in self._calls):
            return [loading]
        return [f"assert {loading}.success" if is_sound else f"assert not {loading}.success"]

    def _control(self, call: Control, overlapping: bool) -> str:
        if call.action == "flush":
            return "engine.tokenizer_manager.flush_cache()" if overlapping else "engine.flush_cache()"
        mode = literal(call.action.removeprefix("pause-"))
        control = "resume(engine)" if call.action == "continue" else f"pause(engine, {mode})"
        return control if overlapping else f"engine.loop.run_until_complete({control})"

    def _abort(self, step: int, call: Abort) -> list[str]:
        meant = events.aborted_among(self._calls, step)
        if call.hangs_up:
            running = filter(self._is_overlapped, meant)
            return [f"engine.loop.call_soon(call_{n}.cancel)  # The client hangs up." for n in running]
        return ["engine.tokenizer_manager.abort_request(abort_all=True)"] if meant else []

    def _is_overlapped(self, step: int) -> bool:
        calls = self._calls
        is_paused = events.is_paused_after(calls[:step]) and isinstance(calls[step], Generate)
        return is_paused or any(call.after != Timing() for call in calls[step : step + 2])

    def _lines(self, step: int, call: Event) -> list[str]:
        overlapping = self._is_overlapped(step)
        if isinstance(call, Abort):
            return self._abort(step, call)
        if isinstance(call, EveryRoute):
            raise CannotBuild(
                "it needs SGLang's HTTP server, and its message names the route and the request"
            )
        if isinstance(call, Memory):
            return [
                f"engine.{call.action}_memory_occupation({literal(list(call.tags)) if call.tags else ''})"
            ]
        if isinstance(call, TimedUpdate):
            self._version += 1
            return [
                f"update_weights{'_from_disk' if call.from_disk else ''}(engine, version={self._version})"
            ]
        if isinstance(call, Control):
            lines = [self._control(call, overlapping)]
        elif isinstance(call, Generate):
            lines = [self._overlapping(step, call)] if overlapping else self._generate(call)
        elif isinstance(call, Load):
            lines = self._load(call, overlapping)
        else:
            self._loaded.discard(call.adapter)
            method = "async_unload_lora_adapter" if overlapping else "unload_lora_adapter"
            lines = [f"engine.{method}({self._name(call.adapter)})"]
        return [f"call_{step} = engine.loop.create_task({lines[0]})"] if overlapping else lines

    def __iter__(self) -> Iterator[str]:
        running: list[str] = []
        if any(isinstance(call, Generate) and call.in_session for call in self._calls):
            yield "session = open_session(engine)"
        for step, call in enumerate(self._calls):
            if step == self._hanging_step:
                yield "exit_if_it_hangs()"
            if call.after.iterations:
                yield f"let_calls_run(engine, seconds={call.after.iterations * _SECONDS_FOR_AN_ITERATION:g})"
            yield from ["turn_the_event_loop(engine)"] * call.after.turns
            if isinstance(call, Load) and self._overwrites(call):
                folder, adapter = adapter_name(events.name_index(call)), adapter_name(call.adapter)
                yield f"overwrite({literal(folder)}, {literal(adapter)})"
            lines = self._lines(step, call)
            yield from lines
            running += [f"call_{step}" for line in lines if line.startswith(f"call_{step} = ")]
            ends_here = all(later.after == Timing() for later in self._calls[step + 1 : step + 2])
            if running and ends_here and not events.is_paused_after(self._calls[: step + 1]):
                yield f"wait_for(engine, {', '.join(running)})"
                running = []
