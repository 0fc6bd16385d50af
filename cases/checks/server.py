"""The kind of check that holds a running server to a law."""

from collections.abc import Iterator
from typing import Any

from ...models.family import Rules
from .. import wording
from ..types import Request, Rewriting, ServerCase
from . import CheckKind, Size

# Fewer logprobs say too little of the noise.
_FEWEST_TOKENS = 8
_LAWS = {
    "zero-product": "an adapter whose every product B @ A is zero acts like the base model",
    "effect": "an adapter has an effect",
    "forms": "two forms of one update give the same logprobs",
    "neighbours": "a request's logprobs do not depend on its neighbours' adapters",
    "decode": "decode agrees with prefill",
    "reload": "an adapter's logprobs do not depend on the one that had its name and its slot before",
    "eviction": "an adapter gives the same logprobs after an eviction",
}
_ZEROS = {
    "both": "A and B are zero",
    "A": "A is zero",
    "B": "B is zero",
    "crossed": "each rank has its A or its B",
}


def _neighbour(request: Request) -> str:
    on_rank = f" on DP rank {request.dp_rank}" if request.dp_rank else ""
    return f"{request.tokens} for the {wording.whose(request.adapter)}{on_rank}"


class _Server(CheckKind[ServerCase]):
    name = "server"
    needs_a_server = True

    def rules(self, case: Any) -> Rules:
        yield isinstance(case, ServerCase), "the server check takes a case of the type server"
        yield case.modules, "an adapter needs a module"
        yield case.tokens >= _FEWEST_TOKENS, f"a prompt has {_FEWEST_TOKENS} tokens or more"
        others = (*case.before, *case.after)
        yield all(1 <= request.tokens <= 1 << 10 for request in others), "a neighbour has 1 to 1,024 tokens"
        if case.folder is not None:
            yield case.law in ("effect", "forms"), "a user's adapter is held to the laws effect and forms"
            yield not others, "a user's adapter has no neighbours"
        elif case.law == "forms":
            yield case.rewriting != Rewriting(), "the second form must differ from the first"
        yield case.law != "neighbours" or any(one.adapter for one in others), "a neighbour needs an adapter"
        yield case.law != "decode" or case.new_tokens >= 3, "the law of decode takes 3 new tokens or more"
        yield (
            case.law == "neighbours" or not case.asks_the_base,
            "only beside neighbours is the base model asked",
        )

    def sizes(self, case: ServerCase, device: str) -> Iterator[Size]:
        yield Size("neighbours", len(case.before) + len(case.after), 32)

    def facts(self, case: ServerCase, adapter: int | None) -> set[str]:
        """The facts that matter are the server's, which `harness/server/record.py` gathers."""
        return set()

    def possible_facts(self) -> set[str]:
        return set()

    def describe(self, case: ServerCase) -> Iterator[str]:
        yield f"law: {_LAWS[case.law]}"
        modules = wording.listed(list(case.modules))
        if case.folder is not None:
            yield f"adapter: {case.folder}, with its weights for {modules}"
        else:
            yield f"adapter a: rank={case.rank} on {modules}"
        if case.kv_head is not None:
            yield f"of k_proj and v_proj, only KV head {case.kv_head} has weights"
        if case.experts:
            yield f"only the experts {case.first_expert} to {case.first_expert + case.experts - 1} have weights"
        if case.law == "zero-product":
            yield _ZEROS[case.zeros]
        if case.law == "forms":
            yield f"second form: {wording.settings(case.rewriting) or 'as `repair` writes it'}"
        if case.law in ("reload", "eviction") or any(one.adapter for one in (*case.before, *case.after)):
            yield f"other adapters: rank={case.other_rank} on {wording.listed([*case.modules, *case.other_modules])}"
        own = Request(None if case.asks_the_base else 0, case.tokens, case.dp_rank)
        tokens = [*map(_neighbour, case.before), f"[{_neighbour(own)}]", *map(_neighbour, case.after)]
        yield f"tokens of the prompts: {', '.join(tokens)}; each generates {case.new_tokens}"


KINDS = (_Server(),)
