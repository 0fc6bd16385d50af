"""Recipes for adapting and launching a model. The run pairs each with an architecture that the target registers."""

from hypothesis import strategies as st

from ..cases.recipes import AdapterRecipe, Recipe

_SETTINGS = (
    ("use_rslora", True),
    ("init_lora_weights", "pissa"),
    ("init_lora_weights", "olora"),
    ("init_lora_weights", "gaussian"),
    ("alora_invocation_tokens", (5, 6)),
    ("layer_replication", ((0, 2), (0, 1))),
    ("layers_to_transform", (1,)),
    ("bias", "all"),
    ("lora_bias", True),
)
_seeds = st.integers(0, (1 << 32) - 1)


def _one_in(count: int) -> st.SearchStrategy[bool]:
    return st.sampled_from([False] * (count - 1) + [True])


@st.composite
def _adapters(draw: st.DrawFn, may_be_late: bool) -> AdapterRecipe:
    return AdapterRecipe(
        draw(st.sampled_from(["usual", "usual-and-vocabulary", "attention", "usual", "some", "any"])),
        draw(_seeds),
        draw(st.sampled_from([8, 4, 16, 3])),
        draw(st.sampled_from(["numbered", "numbered", "none", "peft", "shared-outer"])),
        (draw(st.sampled_from(_SETTINGS)),) if draw(_one_in(5)) else (),
        draw(st.sampled_from(["late", "as-tensors"])) if may_be_late and draw(_one_in(4)) else "at-start-up",
    )


@st.composite
def twin_recipes(draw: st.DrawFn) -> Recipe:
    """Recipes that compare the values of a small twin."""
    return Recipe(
        "architecture",
        tuple(draw(_adapters(may_be_late=True)) for _ in range(1 + draw(_one_in(4)))),
        tp=1 + draw(_one_in(3)),
        ep=draw(st.booleans()),
        # The other backends' kernels take longer, and know nothing of the architecture.
        backend=draw(st.sampled_from(["triton", "csgmv"])) if draw(_one_in(4)) else "torch_native",
        dtype="bfloat16" if draw(_one_in(5)) else "float16",
        all_targets=draw(_one_in(3)),
        flips_tie=draw(_one_in(4)),
        image=not draw(_one_in(4)),
        seed=draw(_seeds),
    )


@st.composite
def plain_recipes(draw: st.DrawFn) -> Recipe:
    adapter = AdapterRecipe(
        draw(st.sampled_from(["attention", "usual"])),
        rank=draw(st.sampled_from([8, 4])),
        loaded=draw(st.sampled_from(["at-start-up", "late"])),
    )
    return Recipe(adapters=(adapter,), all_targets=draw(_one_in(3)), seed=draw(_seeds))


@st.composite
def start_up_recipes(draw: st.DrawFn) -> Recipe:
    """Recipes for a start-up at the model's true widths, with SGLang's own choices for a card."""
    return Recipe(
        "start-up",
        (draw(_adapters(may_be_late=False)),),
        tp=draw(st.sampled_from([1, 2, 4])),
        ep=draw(_one_in(3)),
        backend=draw(st.sampled_from(["csgmv", "triton"])),
        dtype="bfloat16",
        all_targets=draw(st.booleans()),
        image=False,
        gpu=draw(st.sampled_from(["H100", "B200", "A100"])),
        automatic_runner=not draw(_one_in(3)),
        seed=draw(_seeds),
    )


@st.composite
def quantized_start_up_recipes(draw: st.DrawFn) -> Recipe:
    """The adapter is on the attention and on the experts, in the form that has the fewest tensors."""
    return Recipe(
        "start-up",
        (AdapterRecipe(rank=draw(st.sampled_from([8, 16])), experts="shared-outer"),),
        tp=1 + draw(_one_in(6)),
        ep=draw(st.booleans()),
        backend=draw(st.sampled_from(["csgmv", "triton"])),
        dtype="bfloat16",
        image=False,
        automatic_runner=draw(_one_in(3)),
        seed=draw(_seeds),
    )
