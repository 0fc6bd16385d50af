"""What a worker saw while it ran a case."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from .totals import Totals


class Spot(NamedTuple):
    """Names one observed tensor."""

    rank: int
    step: int
    layer: int | None
    site: str
    # "output", or a side of the adapter ("A", "B").
    what: str = "output"
    adapter: int | None = None


@dataclass(frozen=True)
class Locus:
    """Where a failure is. It stays the same while a case shrinks, and prints as the failure's signature."""

    # A site's name, or "experts" for a whole MoE layer.
    site: str = ""
    # What is wrong there, such as a side of the adapter, an entry in the manager's tables, or a process's end.
    aspect: str = ""
    # An exception's type.
    exception: str = ""
    # The innermost function of SGLang. Code that spins has no steady one, so it gives its outermost.
    function: str = ""
    outermost_function: str = ""
    kernel: str = ""
    argument: str = ""
    # Of a worker that died. A signal's number is negated.
    exit_code: int | None = None

    def __str__(self) -> str:
        if self.kernel:
            return f"{self.kernel}: {self.argument}" if self.argument else self.kernel
        words = [word for word in (self.site, self.aspect, self.exception) if word]
        if self.function:
            words += ["in", self.function]
        if self.outermost_function:
            words += ["under", self.outermost_function]
        return " ".join(words)


RANKS_DISAGREE = Locus(aspect="ranks disagree")
StopKind = Literal["crash", "hang", "out-of-bounds", "does-not-compile", "refused", "absent", "error"]


class Hazard(NamedTuple):
    """A fault that does not end the case, and that need not change a value here."""

    kind: Literal["race", "broken-import", "wrong-state"]
    locus: Locus
    message: str


@dataclass(frozen=True)
class Stop:
    """Why a case ended early."""

    kind: StopKind
    message: str
    _: KW_ONLY
    rank: int = 0
    step: int | None = None
    trace: str = ""
    # The adapter that was being loaded.
    adapter: int | None = None
    # The interpreter gave up on a kernel that the compiler may well accept.
    ask_compiler: bool = False
    locus: Locus = Locus()
    # This rank only lost a peer, whose own stop says more.
    lost_a_peer: bool = False
    # The case is absent for want of a newer Triton, not of something in SGLang.
    environment_mismatch: bool = False
    # What the suite looked for in vain, and its file that did.
    symbol: str = ""
    bridge: str = ""

    @property
    def signature(self) -> str:
        return str(self.locus)


@dataclass(frozen=True)
class PoolState:
    """The manager's tables after a step, with adapters given by their index in the case."""

    # Adapters that any of the manager's tables still mention, and those that all of them do.
    mentioned: frozenset[int]
    loaded: frozenset[int]
    slots: dict[int, int]
    # Slots whose two tables disagree about who holds them.
    disputed_slots: tuple[int, ...] = ()
    free_slots: int = 0
    # The manager's count of pinned adapters, if it keeps one.
    pinned: int | None = None
    # An idle DP rank kept the routing of the batch before.
    stale_routing: bool = False
    # Why SGLang turned the step's load down.
    refusal: str | None = None
    # After a load from tensors: how many payloads were sent, and which of them this rank opened.
    payloads: tuple[int, tuple[int, ...]] | None = None
    # After a weight update: (stage, module, is a LoRA wrapper, times the stage reached it).
    visits: tuple[tuple[str, str, bool, int], ...] = ()


@dataclass(frozen=True)
class ParsedFlags:
    """A launch command as SGLang's own parser reads it. Keys are the names of ServerArgs' fields."""

    # Defaults included.
    values: dict[str, Any] = field(default_factory=dict)
    # The spelling of each flag that was given.
    given: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    # What --lora-target-modules accepts. Empty if it accepts anything.
    module_names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Reply:
    """What the engine answered to one sample of one prompt."""

    prompt: int
    output_ids: tuple[int, ...] = ()
    # The first token of a prompt has none.
    prompt_logprobs: tuple[float, ...] = ()
    output_logprobs: tuple[float, ...] = ()
    # Why it ended early.
    aborted: str | None = None
    # The logprob of every token of the vocabulary, at each place that was scored.
    table: tuple[tuple[float, ...], ...] = ()


class RouteAnswer(NamedTuple):
    status: int
    text: str
    # The adapter of each request that reached the scheduler. None is the base model.
    served: frozenset[str | None]
    # The route's own schema says that it takes an adapter.
    takes_adapters: bool


@dataclass
class Call:
    """One call to the engine. Its start and its end are numbered together with those of all the others."""

    started: int
    # The names in the engine's registry as the call started, and as it returned.
    before: frozenset[str]
    after: frozenset[str] = frozenset()
    ended: int | None = None
    # The message of a call that failed.
    error: str | None = None
    # The type of its exception, unless that is one by which SGLang turns a call down.
    exception: str = ""
    replies: list[Reply] = field(default_factory=list)
    # The names that the answer to a load or an unload lists.
    reported: frozenset[str] | None = None
    # Of a call to every route, by path.
    routes: dict[str, RouteAnswer] = field(default_factory=dict)

    @property
    def is_answered(self) -> bool:
        return self.error is None and bool(self.replies) and not any(one.aborted for one in self.replies)


@dataclass(frozen=True)
class Wrapper:
    """A module that SGLang has wrapped for LoRA, on one rank."""

    rank: int
    name: str
    # Of each matrix that it adapts: the base matrix's outputs and inputs, its A buffer's shape and its B buffer's.
    shapes: tuple[tuple[tuple[int, ...], ...], ...]
    # Tells apart the buffers of one rank: its process, and the first A buffer. None if it has been given none.
    buffer: tuple[int, int] | None
    # Of a layer of experts: how many of them each token goes to.
    top_k: int = 0


@dataclass
class Observation(Totals):
    tensors: dict[Spot, NDArray[Any]] = field(default_factory=dict)
    shapes: dict[Spot, tuple[int, ...]] = field(default_factory=dict)
    # By rank and step.
    states: dict[tuple[int, int], PoolState] = field(default_factory=dict)
    # Inputs that the code under test wrote to.
    overwritten: list[Spot] = field(default_factory=list)
    # For each rank that looked: an adapter, one of its stray tensors, and whether the pool holds it.
    strays: set[tuple[int, int, bool]] = field(default_factory=set)
    hazards: list[Hazard] = field(default_factory=list)
    stop: Stop | None = None
    # The worker must not be used again, as after an illegal access on a GPU.
    spoiled: bool = False
    launches: int = 0
    # The distinct specialisations of those launches, as JSON.
    specialisations: set[str] = field(default_factory=set)
    # For the packing check: a description of each graph buffer, by packing.
    buffers: dict[str, dict[str, str]] = field(default_factory=dict)
    # Of an engine, by step.
    calls: dict[int, Call] = field(default_factory=dict)
    # What share of its worst-case bound the same model's rounding takes without LoRA. 0 if that is not known.
    base_share_of_bound: float = 0.0
    wrappers: list[Wrapper] = field(default_factory=list)
    # Parameters of SGLang's model that a twin's checkpoint has left unwritten.
    unfilled: set[str] = field(default_factory=set)
    # The constants of stray tensors that some rank's pool has held.
    markers: set[float] = field(default_factory=set)
    # What SGLang has made of the flags for the case's card, by the fields of ServerArgs.
    resolved: dict[str, Any] = field(default_factory=dict)
    # By a watched statement and one side of a comparison in it, the largest number that stood there.
    operands: dict[tuple[int, int], int] = field(default_factory=dict)
    # What SGLang has logged.
    warnings: list[str] = field(default_factory=list)
