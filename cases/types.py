"""A case: small, frozen, plain data that says everything about one run.

Saved cases must mean the same thing for ever. Add fields only with a default that keeps the old meaning.
"""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from .checks import CheckKind, kinds

if TYPE_CHECKING:
    from .checks.serving import ServingKind

Count = Annotated[int, Meta(ge=1, le=1 << 20)]
Index = Annotated[int, Meta(ge=0, le=1 << 20)]
Seed = Annotated[int, Meta(ge=0, le=(1 << 32) - 1)]

Dtype = Literal["float16", "bfloat16", "float32"]
Backend = Literal["triton", "csgmv", "torch_native", "triton_v2"]
Mode = Literal["prefill", "decode", "verify"]
Tier = Literal["exact", "real"]
Aligner = Literal["classic", "virtual", "naive", "torch"]
# How the base weights are stored. `quantized.py` describes each format.
Packing = Literal[
    "none", "wna16", "marlin", "gptq", "fp8", "fp8-tensor", "fp8-channel", "w8a8-fp8", "int8", "w8a8-int8"
]
MemoryTag = Literal["kv_cache", "weights", "cuda_graph"]


class Frozen(Struct, frozen=True, forbid_unknown_fields=True, cache_hash=True):
    """Base of every piece of a case. Cases are the keys of many caches."""


class AnyCase(Frozen, frozen=True):
    """Every case has a `check`, as a field or as a constant of its type."""

    @property
    def kind(self) -> CheckKind[Any]:
        return kinds()[self.check]  # type: ignore[attr-defined]


class Layer(Frozen, frozen=True):
    mixer: Literal["attention", "linear", "mamba", "none"] = "attention"
    ffn: Literal["dense", "moe", "none"] = "dense"


class Model(Frozen, frozen=True):
    family: str = "llama"
    layers: tuple[Layer, ...] = (Layer(),)
    hidden: Count = 16
    heads: Count = 1
    kv_heads: Count = 1
    head_size: Count = 8
    output_gate: bool = False
    # The attention's projections have biases.
    attention_bias: bool = False
    # Width of the dense MLP.
    inner: Count = 16
    experts: Index = 0
    top_k: Index = 0
    expert_inner: Count = 16
    # Width of the shared expert beside the routed ones; 0 for none.
    shared_inner: Index = 0
    # The shared expert runs inside the MoE kernel, as one more expert.
    fused_shared_expert: bool = False
    vocab: Count = 64
    # Latent attention only.
    q_latent: Count = 16
    kv_latent: Count = 16
    rope_size: Count = 8
    # Linear-attention and Mamba layers only.
    state_heads: Count = 1
    state_key_heads: Count = 1
    state_size: Count = 8
    packing: Packing = "none"
    # The routed experts' sum is multiplied by this.
    routed_scale: Annotated[float, Meta(ge=0.25, le=4)] = 1.0


class Layout(Frozen, frozen=True):
    tp: Count = 1
    ep: Count = 1
    dp: Count = 1
    # Sizing and slicing build one rank at a time. Empty means every rank.
    sampled_ranks: tuple[Index, ...] = ()

    @property
    def attention_tp(self) -> int:
        return self.tp // self.dp

    @property
    def moe_tp(self) -> int:
        return self.tp // self.ep

    @property
    def ranks(self) -> tuple[int, ...]:
        return self.sampled_ranks or tuple(range(self.tp))


class Server(Frozen, frozen=True):
    dtype: Dtype = "float16"
    backend: Backend = "triton"
    chunk: Count = 16
    virtual_experts: bool = False
    max_rank: Count = 1
    slots: Count = 2
    eviction: Literal["lru", "fifo"] = "lru"
    # How --lora-target-modules is given. "omitted" leaves it out, and "inferred" --max-lora-rank as well.
    targets: Literal["listed", "all", "inferred", "omitted"] = "listed"
    # The list to give. Empty means what the adapters need.
    listed_targets: tuple[str, ...] = ()
    # --experts-shared-outer-loras, as opposed to detection from the start-up adapters.
    declare_shared_outer: bool = False
    strict_loading: bool = False
    # Largest batch of the decode graph; 0 for no graph.
    graph_batch: Index = 0
    # The MoE graph buffers are first sized for this many more requests, as before the KV cache is measured.
    graph_surplus: Index = 0
    # Largest token count of the prefill graph; 0 for no graph.
    graph_tokens: Index = 0
    # The card whose tuned tiles SGLang looks up. "cpu" leaves it the device's own.
    tiles_of: str = "cpu"
    # Latent attention folds kv_b_proj into its queries and outputs in a prefill too, as it does in a decode.
    absorb_prefill: bool = False
    # csgmv may split long sums, which an environment variable allows.
    split_k: bool = False
    # The LM head scores this many rows at a time; 0 leaves SGLang's default.
    logit_chunk: Index = 0
    # Further slots that come before the case's own, held by adapters that it never uses. Enough of them put
    # its weights past element 2**31 of the pool.
    slots_before: Index = 0
    # --moe-dense-tp-size 1: every rank holds the whole of a MoE model's dense MLPs.
    whole_dense_mlps: bool = False
    # There is no model and no manager. The MoE hooks are handed their buffers and their routing directly.
    bare: bool = False
    # Each batch starts with a further request of this many tokens, for the base model, whose outputs are not
    # looked at. Enough of them put the case's own rows past element 2**31 of a layer's input or output.
    tokens_before: Index = 0
    # Further switches of SGLang's that are on: variables of the environment, or in lower case fields of ServerArgs.
    switches: tuple[Annotated[str, Meta(pattern=r"\A[A-Za-z]\w{0,99}\Z")], ...] = ()
    # Real ranks each have a hash seed of their own. Unless this is on, odd ones go through a set backwards.
    same_set_order: bool = False

    @property
    def all_slots(self) -> int:
        return self.slots_before + self.slots


class Override(Frozen, frozen=True):
    """One entry of PEFT's rank_pattern or alpha_pattern."""

    # One of the adapter's targets.
    target: str
    value: Annotated[float, Meta(gt=0, le=1 << 20)]


class Stray(Frozen, frozen=True):
    """A tensor of an adapter for something that the reference has no site for, such as a router."""

    key: str
    shape: Annotated[tuple[Annotated[int, Meta(ge=1, le=1 << 12)], ...], Meta(max_length=2)]


class Adapter(Frozen, frozen=True):
    rank: Count = 1
    alpha: Annotated[float, Meta(gt=0, le=1 << 20)] = 1.0
    targets: tuple[str, ...] = ()
    # Layers that carry weights. Empty means all.
    layers: tuple[Index, ...] = ()
    # numbered: a tensor for each expert. packed: one 3-D tensor. peft: PEFT's target_parameters form.
    expert_format: Literal["numbered", "packed", "peft"] = "numbered"
    # All experts share gate and up's A, and down's B.
    shared_outer: bool = False
    # In the numbered format, the shared side is saved as expert 0's.
    outer_as_expert_0: bool = False
    # Experts that carry weights, in the numbered format. Empty means all.
    experts: tuple[Index, ...] = ()
    # One qkv_proj or gate_up_proj tensor pair with a single A, in place of one pair for each part.
    fused: bool = False
    # 0 is model order, 1 its reverse, anything else a shuffle. A safetensors file sorts its keys.
    key_order: Index = 0
    # Pairs of a key and the key to save it under. "{}" stands for an expert's number.
    renames: tuple[tuple[str, str], ...] = ()
    # How adapter_config.json names the targets.
    target_spelling: Literal["names", "paths", "all-linear", "regex"] = "names"
    # Entries of adapter_config.json to write as given here, each with its value as JSON.
    settings: tuple[tuple[str, str], ...] = ()
    strays: Annotated[tuple[Stray, ...], Meta(max_length=64)] = ()
    # The adapter comes with a token that the base model lacks.
    adds_a_token: bool = False
    source: Literal["safetensors", "bin", "tensors", "bucket"] = "safetensors"
    stored_as_float32: bool = False
    rslora: bool = False
    rank_pattern: tuple[Override, ...] = ()
    alpha_pattern: tuple[Override, ...] = ()
    # Non-gated experts keep their first matrix under the checkpoint's name, up_proj, and not as gate_proj.
    plain_up_name: bool = False
    # A bank of shared experts is saved as one wide MLP, which is shared-outer by its nature.
    flat_shared: bool = False
    # PEFT saves the base weights of an adapted embedding table or LM head beside the update.
    base_copies: bool = False
    at_startup: bool = True
    pinned: bool = False
    # Its folder has the base tokenizer's added_tokens.json, whose tokens the base model has.
    lists_base_tokens: bool = False


class Request(Frozen, frozen=True):
    # An index into the case's adapters; None asks for the base model.
    adapter: Index | None = 0
    tokens: Index = 1
    dp_rank: Index = 0


class Batch(Frozen, frozen=True, tag="batch", tag_field="step"):
    requests: tuple[Request, ...] = (Request(),)
    mode: Mode = "prefill"
    # DP ranks that decode while the others prefill.
    decoding_ranks: tuple[Index, ...] = ()
    # Experts that receive tokens. Empty means all.
    busy_experts: tuple[Index, ...] = ()
    # Some routes are -1, as for an expert on another rank.
    remote_routes: bool = False
    # If the batch fits a graph: how many requests (decode) or tokens (prefill) larger that graph is.
    graph_padding: Index = 0
    # Prefill scores every token, not just each request's last.
    scores_prompt: bool = False

    @property
    def tokens(self) -> int:
        return sum(request.tokens for request in self.requests)

    def on_rank(self, dp_rank: int) -> tuple[Request, ...]:
        return tuple(request for request in self.requests if request.dp_rank == dp_rank)

    def mode_on(self, dp_rank: int) -> Mode:
        return "decode" if dp_rank in self.decoding_ranks else self.mode


Flaw = Literal[
    "missing-file", "rank-too-large", "dora", "added-tokens", "payload-count", "replicas", "pins-last-slot"
]


class Load(Frozen, frozen=True, tag="load", tag_field="step"):
    adapter: Index = 0
    # Load under the name of an earlier adapter, which has been unloaded.
    name_of: Index | None = None
    # What is wrong with the request. SGLang must refuse it and keep nothing of it.
    flaw: Flaw | None = None


class Unload(Frozen, frozen=True, tag="unload", tag_field="step"):
    adapter: Index = 0


class Update(Frozen, frozen=True, tag="update", tag_field="step"):
    """Sends the case's base weights to a server that started with others."""

    chunks: Count = 1
    # 0 is model order, 1 its reverse, anything else a shuffle.
    order: Index = 0


Step = Batch | Load | Unload | Update


class Compilation(Frozen, frozen=True):
    """Also compile what the case launches of one kernel, for a GPU that need not be there."""

    kernel: str
    architecture: Annotated[str, Meta(pattern=r"^(sm[0-9]{2,3}|gfx[0-9a-f]{3,4})$")] = "sm90"


class ServingCase(AnyCase, frozen=True, tag="serving", tag_field="type"):
    """A model behind a LoRAManager, and what happens to it."""

    # The name of a kind of check.
    check: str
    model: Model = Model()
    layout: Layout = Layout()
    server: Server = Server()
    adapters: tuple[Adapter, ...] = ()
    steps: tuple[Step, ...] = ()
    tier: Tier = "exact"
    seed: Seed = 0
    compilation: Compilation | None = None

    @property
    def kind(self) -> "ServingKind":
        return kinds()[self.check]  # type: ignore[return-value]

    @property
    def batches(self) -> tuple[Batch, ...]:
        return tuple(step for step in self.steps if isinstance(step, Batch))

    @property
    def live(self) -> bool:
        """Whether all ranks run at once and talk to each other."""
        return self.kind.live

    @property
    def base_seed(self) -> int:
        """The seed of the base model's weights."""
        return self.seed

    @property
    def max_rank(self) -> int:
        """The pool's, which the server may have inferred."""
        if self.server.targets != "inferred":
            return self.server.max_rank
        return max((adapter.rank for adapter in self.adapters if adapter.at_startup), default=0)

    @property
    def pool_is_shared_outer(self) -> bool:
        return self.server.declare_shared_outer or any(a.shared_outer and a.at_startup for a in self.adapters)

    def absorbs(self, batch: Batch) -> bool:
        """Whether latent attention folds kv_b_proj into its queries and outputs for this batch."""
        return batch.mode != "prefill" or self.server.absorb_prefill

    def graph_size(self, batch: Batch) -> int | None:
        """The size of the captured graph that runs this batch, in a prefill's tokens or a rank's requests."""
        if batch.mode == "prefill":
            size, limit = batch.tokens, self.server.graph_tokens
        else:
            size = max(len(batch.on_rank(rank)) for rank in range(self.layout.dp))
            limit = self.server.graph_batch
        return min(size + batch.graph_padding, limit) if size <= limit else None


class Timing(Frozen, frozen=True):
    """When a call to the engine starts, counted from the start of the call before it."""

    # Of the scheduler. None waits until the engine has nothing left to do.
    iterations: Annotated[int, Meta(ge=0, le=64)] | None = None
    # Further turns of the tokenizer manager's event loop. With neither, two calls start in the same instant.
    turns: Annotated[int, Meta(ge=0, le=64)] = 0


class Prompt(Frozen, frozen=True):
    # Asks for the name of this adapter, which the case need not have. None asks for the base model.
    adapter: Index | None = 0
    tokens: Count = 3
    # Prompts with the same text start with the same tokens.
    text: Index = 0
    # A prefix-cache key of the client's own: a word, or the id that the engine has given to adapter `key_of`.
    cache_key: Literal["none", "word", "id"] = "none"
    key_of: Index = 0


class Generate(Frozen, frozen=True, tag="generate", tag_field="step"):
    """Several prompts go as one batch request."""

    prompts: tuple[Prompt, ...] = (Prompt(),)
    new_tokens: Annotated[int, Meta(ge=1, le=64)] = 1
    samples: Annotated[int, Meta(ge=1, le=8)] = 1
    streamed: bool = False
    # A prompt whose logprobs are asked for cannot come from the prefix cache.
    scores_prompt: bool = False
    # Over HTTP: goes to the OpenAI route, where the model's name is "model:adapter".
    openai: bool = False
    after: Timing = Timing()
    # A turn of the history's one session: the prompt goes on from the last turn that was answered.
    in_session: bool = False


class EveryRoute(Frozen, frozen=True, tag="routes", tag_field="step"):
    """One short request to each route of the HTTP server that takes a model or an adapter."""

    adapter: Index | None = 0
    # field: in lora_path. suffix: as the model "model:adapter". bare: as the model that /v1/models lists.
    naming: Literal["field", "suffix", "bare"] = "field"
    streamed: bool = False
    after: Timing = Timing()


class Abort(Frozen, frozen=True, tag="abort", tag_field="step"):
    # Of the requests so far, this many before the latest. None aborts them all.
    back: Index | None = 0
    # The client goes away without a word.
    hangs_up: bool = False
    after: Timing = Timing()


class Control(Frozen, frozen=True, tag="control", tag_field="step"):
    """The calls around an RL step."""

    action: Literal["flush", "pause-abort", "pause-retract", "pause-in_place", "continue"] = "flush"
    after: Timing = Timing()


class Memory(Frozen, frozen=True, tag="memory", tag_field="step"):
    """A trainer that shares the engine's GPUs takes their memory, or gives it back."""

    action: Literal["release", "resume"] = "release"
    # Empty means all.
    tags: tuple[MemoryTag, ...] = ()
    after: Timing = Timing()


class TimedLoad(Load, frozen=True, tag="load", tag_field="step"):
    after: Timing = Timing()


class TimedUnload(Unload, frozen=True, tag="unload", tag_field="step"):
    """Unloads whatever goes by the adapter's name."""

    after: Timing = Timing()


class TimedUpdate(Update, frozen=True, tag="update", tag_field="step"):
    """Sends the next version of the base weights, and leaves the prefix cache as it is."""

    after: Timing = Timing()
    # As a folder, and so in one piece.
    from_disk: bool = False


Event = Generate | EveryRoute | Abort | Control | Memory | TimedLoad | TimedUnload | TimedUpdate


class Engine(Frozen, frozen=True):
    """The flags that only a whole engine has, and its timing. 0 leaves a limit as SGLang sets it."""

    # Adapters in the host's memory. One more evicts the least recently used.
    host_slots: Index = 0
    prefill_chunk: Index = 0
    # A chunk of a prefill runs in one batch with decodes.
    mixed_chunk: bool = False
    kv_tokens: Annotated[int, Meta(ge=16, le=1 << 14)] = 512
    page_size: Annotated[int, Meta(ge=1, le=16)] = 1
    context: Annotated[int, Meta(ge=16, le=1024)] = 64
    most_running: Index = 0
    prefix_cache: Literal["device", "none", "host", "file"] = "device"
    overlap_scheduler: bool = False
    overlap_loading: bool = False
    # Running adapters are drained once another has waited `drain_after` iterations for a slot.
    drainer: bool = False
    # Tokens that n-gram speculation drafts.
    drafts: Annotated[int, Meta(ge=0, le=8)] = 0
    pp: Annotated[int, Meta(ge=1, le=4)] = 1
    # Calls go to the HTTP server, which has this many tokenizer workers. 0 calls `sglang.Engine`.
    http_workers: Annotated[int, Meta(ge=0, le=4)] = 0
    # There is no LoRA at all. Such a case is the control of one that fails.
    without_lora: bool = False
    drain_after: Annotated[int, Meta(ge=0, le=64)] = 0
    # Overlap loading sees an adapter's copy end after this many iterations, and on odd ranks `copy_lag` later.
    copy_takes: Annotated[int, Meta(ge=0, le=2)] = 2
    copy_lag: Annotated[int, Meta(ge=0, le=2)] = 1
    # An iteration takes a second. The clocks of odd ranks run faster by this many percent.
    clock_gain: Annotated[int, Meta(ge=0, le=100)] = 50
    # What becomes of the base weights when their memory is released. With "off", no memory really is.
    memory_saver: Literal["off", "discards", "backs-up"] = "off"
    # Each name has one folder, which a load first writes its weights to.
    folder_for_each_name: bool = False
    # The session keeps its keys and values from turn to turn, outside the prefix cache.
    streaming_session: bool = False
    # decodes: the decode half of a disaggregated pair. embeds: it serves embeddings, and generates nothing.
    role: Literal["generates", "decodes", "embeds"] = "generates"


class EngineCase(ServingCase, frozen=True, tag="engine", tag_field="type"):
    """SGLang's whole engine, and the calls that its clients make. Any order of calls is valid."""

    check: str = "history"
    steps: tuple[Event, ...] = ()  # type: ignore[assignment]
    engine: Engine = Engine()
    # Of the base weights at start-up.
    version: Index = 0

    @property
    def base_seed(self) -> int:
        return self.seed + (self.version << 32)


class SavedTensor(Frozen, frozen=True):
    """One tensor of a file. Its values come from the case's seed and its key."""

    key: str
    shape: Annotated[tuple[Annotated[int, Meta(ge=0, le=1 << 26)], ...], Meta(max_length=6)]
    # noise: of either sign. scale: around 1. router: sends each token to one of two blocks of experts.
    fill: Literal["noise", "scale", "router", "constant"] = "noise"
    # About the standard deviation, the constant, or a router's experts for each token.
    size: Annotated[float, Meta(ge=-(1 << 20), le=1 << 20)] = 1.0
    # It stands for this many tensors, with an expert's number in place of the key's "{}".
    copies: Index = 0


class OtherFile(Frozen, frozen=True):
    """Weights in an adapter's folder that are not the adapter's, such as those of the merged model."""

    name: Annotated[str, Meta(pattern=r"\A\w[\w .()-]{0,99}\.(safetensors|bin|pt)\Z")]
    tensors: tuple[SavedTensor, ...]
    # The folder has a model.safetensors.index.json, which lists this file alone.
    is_indexed: bool = False


class SavedAdapter(Frozen, frozen=True):
    # The text of adapter_config.json.
    config: str
    tensors: tuple[SavedTensor, ...]
    # With --lora-paths, by a later load of its folder, or by a later load of its tensors.
    loaded: Literal["at-start-up", "late", "as-tensors"] = "at-start-up"
    pinned: bool = False
    adds_a_token: bool = False
    # Its weights are in a .bin file.
    is_pickled: bool = False
    # Of its config's file.
    encoding: Literal["utf-8", "utf-8-sig", "utf-16"] = "utf-8"
    # As the server is told it. Left out, it is a letter.
    name: str | None = None
    other_file: OtherFile | None = None


class ArchitectureCase(AnyCase, frozen=True, tag="architecture", tag_field="type"):
    """A launch of SGLang's engine: any model's files, adapters' files, and flags. With no adapter, LoRA is off."""

    check: str
    # The text of config.json.
    config: str
    checkpoint: tuple[SavedTensor, ...] = ()
    adapters: tuple[SavedAdapter, ...] = ()
    # Fields of SGLang's ServerArgs, each with its value as JSON.
    flags: tuple[tuple[str, str], ...] = ()
    # The card whose defaults SGLang resolves.
    gpu: str = "H100"
    # Each prompt has an image in it.
    image: bool = False
    seed: Seed = 0
    # SGLang's switches in the environment, each with its value.
    variables: tuple[tuple[str, str], ...] = ()
    # Further JSON files in the model's folder, such as hf_quant_config.json, each with its text.
    model_files: tuple[tuple[Annotated[str, Meta(pattern=r"\A\w+\.json\Z")], str], ...] = ()
    # The server starts with other base weights, and is then sent the checkpoint's.
    updated: bool = False


class Segment(Frozen, frozen=True):
    slot: Index = 0
    tokens: Index = 1


class MappingStep(Frozen, frozen=True):
    segments: tuple[Segment, ...] = ()
    # Positions after the last segment: other ranks' tokens.
    foreign: Index = 0

    @property
    def tokens(self) -> int:
        return sum(segment.tokens for segment in self.segments) + self.foreign

    @property
    def longest(self) -> int:
        """SGLang wants a length that, times the number of segments, covers every token."""
        share = -(-self.tokens // len(self.segments)) if self.segments else 0
        return max([share, *(segment.tokens for segment in self.segments)])


class MappingCase(AnyCase, frozen=True, tag="mapping", tag_field="type"):
    """Calls of the function that gives each token its adapter's slot."""

    check: ClassVar[str] = "mapping"

    path: Literal["fallback", "kernel"] = "fallback"
    # The LoRA rank in each slot; 0 for the base model.
    slot_ranks: tuple[Index, ...] = (1,)
    steps: tuple[MappingStep, ...] = (MappingStep(),)
    # Length of the buffer that all steps reuse, as under a graph; 0 lets each step allocate.
    buffer: Index = 0
    compilation: Compilation | None = None


class AlignmentCase(AnyCase, frozen=True, tag="alignment", tag_field="type"):
    """One call of an aligner, which sorts routes into blocks of one expert each."""

    check: ClassVar[str] = "alignment"

    # classic: sorts by adapter, then by expert. virtual: sorts by virtual expert. naive and torch: the same
    # two, as SGLang also has them in Python.
    path: Aligner = "classic"
    experts: Count = 1
    top_k: Count = 1
    block: Count = 16
    slots: Count = 1
    segments: tuple[Segment, ...] = (Segment(),)
    # Some routes are -1, and some are the first id past the last expert.
    remote_routes: bool = False
    routes_past_end: bool = False
    seed: Seed = 0

    @property
    def tokens(self) -> int:
        return sum(segment.tokens for segment in self.segments)


class ImportsCase(AnyCase, frozen=True, tag="imports", tag_field="type"):
    """All imports of SGLang's own modules in LoRA's code, and of LoRA's code elsewhere."""

    check: ClassVar[str] = "imports"


class Rewriting(Frozen, frozen=True):
    """Other ways to put one update to a server."""

    reversed_ranks: bool = False
    # Further ranks, with zeros.
    padding: Index = 0
    # lora_alpha is doubled this often, and B halved.
    doublings: Annotated[int, Meta(ge=0, le=8)] = 0
    # The other attention and MLP modules of its layers are there too, with zeros.
    filled: bool = False
    # 3-D tensors in place of numbered experts. In a shared-outer pool, it is the other way round.
    repacked: bool = False
    # The request goes to the DP rank that is this many further on.
    dp_shift: Index = 0


class ServerCase(AnyCase, frozen=True, tag="server", tag_field="type"):
    """One law, for a server that someone else has started. The shapes are those of that server's model."""

    check: ClassVar[str] = "server"

    law: Literal["zero-product", "effect", "forms", "neighbours", "decode", "reload", "eviction"]
    # The paths of the projections that have weights. Of a user's adapter, short names such as self_attn.q_proj.
    modules: tuple[str, ...]
    # A user's own adapter, in place of a generated one.
    folder: str | None = None
    # Other adapters, such as the neighbours', have weights there too.
    other_modules: tuple[str, ...] = ()
    # Of the batch. Adapter 0 is the one that the law is about.
    before: tuple[Request, ...] = ()
    after: tuple[Request, ...] = ()
    rank: Count = 1
    other_rank: Count = 1
    # Only this head's rows of k_proj and v_proj have weights.
    kv_head: Index | None = None
    # Only so many experts have weights, from `first_expert` on. 0 means all.
    experts: Index = 0
    first_expert: Index = 0
    # What makes each product zero. crossed: every rank of every matrix has either its A or its B.
    zeros: Literal["both", "A", "B", "crossed"] = "both"
    rewriting: Rewriting = Rewriting()
    # The request whose logprobs are compared is for the base model.
    asks_the_base: bool = False
    tokens: Annotated[int, Meta(ge=1, le=1 << 10)] = 12
    new_tokens: Annotated[int, Meta(ge=1, le=64)] = 1
    dp_rank: Index = 0
    seed: Seed = 0


Case = ServingCase | EngineCase | ArchitectureCase | MappingCase | AlignmentCase | ImportsCase | ServerCase
