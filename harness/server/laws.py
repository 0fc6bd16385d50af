"""What each law asks of a server: two ways to put a question, whose answers must agree."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from ...cases.running import MOST_VALUES
from ...cases.types import OtherFile, Request, SavedAdapter, ServerCase
from ...models.keys import module_name
from ..adapters.writing import PlainAdapter
from .client import Declined, Scored
from .folders import Generated, Written
from .record import on_paper
from .running import RunningServer

# An answer for each prompt.
Answers = list[Scored]
Prompts = Sequence[list[int]]


class Unsendable(Declined):
    """The user's own adapter cannot be tested, which no run may pass over."""


def distances(one: Answers, other: Answers) -> list[float]:
    """For each prompt, the mean difference of the logprobs, as far as the tokens are the same."""
    found = []
    for first, second in zip(one, other, strict=True):
        alike = np.logical_and.accumulate(np.equal(first.ids, second.ids))
        differences = np.abs(np.subtract(first.logprobs, second.logprobs))[alike]
        found.append(float(np.nan_to_num(differences, nan=np.inf).mean()) if differences.size else 0.0)
    return found


class Law:
    """Its adapter is a generated one. `gain` multiplies the scale of every adapter in a question."""

    # The failure's signature, and what the two answers are.
    aspect, sides = "no effect", ("with the adapter", "with zeros in place of its B")

    def __init__(self, server: RunningServer, case: ServerCase) -> None:
        self.server, self.case, self._client, traits = server, case, server.client, server.traits
        self._written = functools.cache(self._write)
        self._recent: dict[object, Answers] = {}
        experts = range(case.first_expert, case.first_expert + case.experts) if case.experts else None
        head = None if case.kv_head is None else (case.kv_head, traits.kv_heads)
        self._own = Generated(case.modules, case.rank, case.seed, experts=experts, kv_head=head)

    def _plain(self, adapter: Generated) -> PlainAdapter:
        return adapter.plain(self.server.projections, self.server.traits.shared_outer)

    def _write(self, adapter: Generated) -> Written:
        traits, plain = self.server.traits, self._plain(adapter)
        if lacking := set(adapter.modules) - {one.path for one in plain.projections}:
            raise Declined(f"no adapter on {min(lacking)[:200]} can be sent to this server")
        if plain.rank > traits.max_rank:
            raise Declined(f"the server's largest rank is {traits.max_rank}")
        if (adapter.experts and adapter.experts.stop > traits.experts) or (
            self.case.kv_head or 0
        ) >= traits.kv_heads:
            raise Declined("the server's model has fewer experts or KV heads")
        # The experts of one layer at rank 1 are never too many.
        values = plain.rank * traits.values_a_rank(adapter.modules, len(adapter.experts or ()))
        if plain.rank > 1 and values > MOST_VALUES:
            raise Declined(f"an adapter would have more than {MOST_VALUES:,} values")
        if warning := self.server.warning(plain, is_a_batch=bool(self.case.before or self.case.after)):
            raise Declined(f"not sent, since that is {warning}")
        return self.server.folder.write(plain)

    def _other(self, number: int, zeros: str | None = None) -> Written:
        modules = tuple(dict.fromkeys((*self.case.modules, *self.case.other_modules)))
        seed = self.case.seed + (number << 32)
        return self._written(Generated(modules, self.case.other_rank, seed, zeros, self._own.experts))

    @property
    def adapter(self) -> Written:
        return self._written(self._own)

    @property
    def on_paper(self) -> SavedAdapter:
        plain = self._plain(self._own)
        return on_paper(plain.config, plain.shapes)

    def _each(self, name: str | None, prompts: Prompts, dp_shift: int = 0) -> Answers:
        questions = (self.server.question(name, ids, self.case.dp_rank + dp_shift) for ids in prompts)
        return [self._client.score([question], 1)[0] for question in questions]

    def alone(self, adapter: Written | None, gain: float, prompts: Prompts, dp_shift: int = 0) -> Answers:
        """None is the base model. An answer is asked for once, until `forget`."""
        key = (adapter, adapter and gain, str(prompts), dp_shift)
        if key not in self._recent:
            with self._client.serving(adapter.at(gain)) if adapter else contextlib.nullcontext() as name:
                self._recent[key] = self._each(name, prompts, dp_shift)
        return self._recent[key]

    def forget(self) -> None:
        self._recent.clear()

    def _in_the_batch(self, gain: float, prompts: Prompts, zeros: str | None = None) -> Answers:
        """`zeros` is for the neighbours' adapters."""
        case, answers = self.case, []
        own = Request(None if case.asks_the_base else 0, case.tokens, case.dp_rank)
        requests = (*case.before, own, *case.after)
        with contextlib.ExitStack() as stack:
            names: dict[int | None, str | None] = {None: None}
            for number in sorted({one.adapter for one in requests if one.adapter is not None}):
                adapter = self._other(number, zeros) if number else self.adapter
                names[number] = stack.enter_context(self._client.serving(adapter.at(gain)))
            for ids in prompts:
                texts = [self.server.prompt(ids[0], str(at), one.tokens) for at, one in enumerate(requests)]
                texts[len(case.before)] = ids
                batch = [
                    self.server.question(names[one.adapter], text, one.dp_rank)
                    for one, text in zip(requests, texts, strict=True)
                ]
                answers.append(self._client.score(batch, case.new_tokens)[len(case.before)])
        return answers

    def pair(self, gain: float, prompts: Prompts) -> tuple[Answers, Answers]:
        """The first is the plainer one, on which the noise is measured."""
        silent = self._written(dataclasses.replace(self._own, zeros="B"))
        return self.alone(self.adapter, gain, prompts), self.alone(silent, gain, prompts)

    def without_lora(self, prompts: Prompts) -> list[float]:
        """How far the two answers lie apart for the base model too."""
        return [0.0]

    def first_gain(self, for_one_module: float) -> float:
        """A power of two. The effects of several modules add up."""
        return float(2 ** max(math.floor(math.log2(for_one_module / math.sqrt(len(self.case.modules)))), 0))

    def uses_a_token(self) -> float:
        """How often a token is sure to meet the adapter's weights, if the routers spread the tokens evenly."""
        traits, own = self.server.traits, [p for p in self.server.projections if p.path in self.case.modules]
        if not all(one.experts for one in own):
            return 1
        return (
            len({one.layer for one in own})
            * traits.top_k
            * (self.case.experts or traits.experts)
            / traits.experts
        )


class ZeroProduct(Law):
    aspect, sides = "zero product", ("for the base model", "with the adapter")

    def pair(self, gain: float, prompts: Prompts) -> tuple[Answers, Answers]:
        zero = self._written(dataclasses.replace(self._own, zeros=self.case.zeros))
        return self.alone(None, gain, prompts), self.alone(zero, gain, prompts)


class TwoForms(Law):
    aspect, sides = "two forms", ("in the first form", "in the second")

    def pair(self, gain: float, prompts: Prompts) -> tuple[Answers, Answers]:
        rewriting = self.case.rewriting
        second = self._written(dataclasses.replace(self._own, rewriting=rewriting))
        return self.alone(self.adapter, gain, prompts), self.alone(second, gain, prompts, rewriting.dp_shift)


class Neighbours(Law):
    aspect, sides = "neighbours", ("beside adapters whose B is zero", "beside the same with their B")

    def pair(self, gain: float, prompts: Prompts) -> tuple[Answers, Answers]:
        if self.server.traits.slots < 2:
            raise Declined("the server has one slot, so no two adapters share a batch")
        return self._in_the_batch(gain, prompts, zeros="B"), self._in_the_batch(gain, prompts)


class Decode(Law):
    aspect, sides = "decode", ("in a prefill of the same tokens", "as they were decoded")

    def _both_ways(
        self, adapter: Written | None, gain: float, prompts: Prompts, decoded: Answers
    ) -> tuple[Answers, Answers]:
        whole = [[ids[0], *answer.ids] for ids, answer in zip(prompts, decoded, strict=True)]
        # The first new token comes from the prefill.
        own = slice(len(prompts[0]), len(whole[0]) - 1)
        prefilled, stepped = (
            [Scored(one.ids[own], one.logprobs[own]) for one in answers]
            for answers in (self.alone(adapter, gain, whole), decoded)
        )
        return prefilled, stepped

    def pair(self, gain: float, prompts: Prompts) -> tuple[Answers, Answers]:
        return self._both_ways(self.adapter, gain, prompts, self._in_the_batch(gain, prompts))

    def without_lora(self, prompts: Prompts) -> list[float]:
        """A decode has other kernels, and may read keys and values of a lower precision."""
        questions = (self.server.question(None, ids, self.case.dp_rank) for ids in prompts)
        decoded = [self._client.score([question], self.case.new_tokens)[0] for question in questions]
        return distances(*self._both_ways(None, 1, prompts, decoded))


class Reload(Law):
    aspect, sides = "reload", ("after an adapter whose B is zero", "after the same with its B")

    def _after(self, earlier: Written, gain: float, prompts: Prompts) -> Answers:
        with self._client.serving(earlier.at(gain)) as name:
            self._each(name, prompts[:1])
        with self._client.serving(self.adapter.at(gain)) as name:
            return self._each(name, prompts)

    def pair(self, gain: float, prompts: Prompts) -> tuple[Answers, Answers]:
        return self._after(self._other(1, "B"), gain, prompts), self._after(self._other(1), gain, prompts)


class Eviction(Law):
    aspect, sides = "eviction", ("at first", "after other adapters have taken every slot")

    def pair(self, gain: float, prompts: Prompts) -> tuple[Answers, Answers]:
        if self.server.has_broken_a_law:
            # A kernel that reads past its slot reads past the whole buffer in the last one.
            raise Declined("a server that has broken a law may not survive an adapter in every slot")
        if not self.server.traits.may_fill_the_slots or self._client.others():
            raise Declined(
                "an eviction would put others' adapters out of their slots, or takes too many of ours"
            )
        with self._client.serving(self.adapter.at(gain)) as name, contextlib.ExitStack() as stack:
            first, other = self._each(name, prompts), self._other(1).at(gain)
            names = [
                stack.enter_context(self._client.serving(other)) for _ in range(self.server.traits.slots)
            ]
            self._client.score([self.server.question(one, prompts[0][:1]) for one in names], 1)
            return first, self._each(name, prompts)


class OwnEffect(Law):
    """The adapter is the user's, as it was saved."""

    sides = ("with the adapter", "with zeros in place of its weights")

    def __init__(self, server: RunningServer, case: ServerCase) -> None:
        super().__init__(server, case)
        self._update = server.own(case.folder)
        if lacking := set(case.modules) - set(map(module_name, self._update.carried.pairs)):
            raise Unsendable(f"the adapter {case.folder} has no {min(lacking)[:200]}")

    @property
    def on_paper(self) -> SavedAdapter:
        folder = self._update.folder
        others = [path for path in folder.path.glob("*.safetensors") if path not in folder.files]
        other_file = OtherFile("other.safetensors", ()) if others else None
        return on_paper(folder.config, folder.shapes, is_pickled=folder.is_pickled, other_file=other_file)

    def _loadable(self, written: Written, what: str) -> Written:
        try:
            with self._client.serving(written.at(1)):
                return written
        except Declined as reason:
            raise Unsendable(f"the server declines {what} {self.case.folder}: {reason}") from None

    @functools.cached_property
    def adapter(self) -> Written:
        if warning := self.server.record.warning(self.on_paper, self.server.projections):
            raise Unsendable(f"the adapter {self.case.folder} was not sent, since it is {warning}")
        return self._loadable(self.server.folder.copy(self._update, self.case.modules), "the adapter")

    @functools.cached_property
    def _second(self) -> Written:
        return self.server.folder.copy(self._update, ())

    def pair(self, gain: float, prompts: Prompts) -> tuple[Answers, Answers]:
        return self.alone(self.adapter, gain, prompts), self.alone(self._second, gain, prompts)

    def first_gain(self, for_one_module: float) -> float:
        return 1

    def uses_a_token(self) -> float:
        """An untrained or a faint matrix does not count, nor do the rows of a table that were never trained."""
        update, uses = self._update, 0.0
        for path, by_expert in update.terms.items():
            matrix = update.model.whole.matrices[path]
            for term in (term for own in by_expert.values() for term in own):
                if module_name(term.pair.keys[1]) in self.case.modules and uses < 1:
                    a, b = (update.factor(term, side).float() for side in "AB")
                    # What one input adds to the outputs, against what a generated adapter's does.
                    added = term.scale * (((b.T @ b) @ a) * a).sum(0).clamp(min=0).div(len(b)).sqrt()
                    is_felt = added * (1 if matrix.is_table else matrix.inputs**0.5) > 2**-8
                    routed = update.model.whole.top_k / matrix.experts if matrix.experts else 1
                    uses += routed * float(is_felt.float().mean())
        return uses


class OwnForms(OwnEffect):
    aspect, sides = "repaired form", ("as it was saved", "in its repaired form")

    @functools.cached_property
    def _second(self) -> Written:
        plain = self._update.plain(self.case.modules)
        if not self.server.traits.shared_outer:
            plain = dataclasses.replace(plain, shared_outer=False, expert_format="numbered")
        if warning := self.server.warning(plain):
            raise Unsendable(f"the repaired form of {self.case.folder} was not sent, since it is {warning}")
        return self._loadable(self.server.folder.write(plain), "the repaired form of")


_OF_A_GENERATED_ADAPTER: dict[str, type[Law]] = {
    "effect": Law,
    "zero-product": ZeroProduct,
    "forms": TwoForms,
    "neighbours": Neighbours,
    "decode": Decode,
    "reload": Reload,
    "eviction": Eviction,
}


def law_of(server: RunningServer, case: ServerCase) -> Law:
    if case.folder is None:
        return _OF_A_GENERATED_ADAPTER[case.law](server, case)
    return (OwnEffect if case.law == "effect" else OwnForms)(server, case)
