"""Changes that a pull request might make to SGLang. Each maps a file to code of ours that goes at its end."""

import subprocess

# A file beside the layers says which of these changes is in force, so that one import serves them all.
SWITCH = "srt/lora/change"
_READ_THE_SWITCH = f"""
def _change():
    import pathlib, sglang

    return (pathlib.Path(sglang.__file__).parent / {SWITCH!r}).read_text()
"""

SWITCHED = {
    "srt/lora/lora.py": _READ_THE_SWITCH
    + """
def _with_rslora(stock):
    import functools

    @functools.wraps(stock)
    def init(self, *args, **kwargs):
        stock(self, *args, **kwargs)
        if self.config.hf_config.get("use_rslora"):
            root = self.config.r**0.5
            self.scaling *= {"right rslora": root, "wrong rslora": root**3}.get(_change(), 1)

    return init


LoRAAdapter.__init__ = _with_rslora(LoRAAdapter.__init__)
""",
    "srt/model_loader/loader.py": _READ_THE_SWITCH
    + """
def _before_an_update(stock):
    def restore_under_lora(model, device):
        wrapped = [module.base_layer for module in model.modules() if hasattr(module, "base_layer")]
        if wrapped and _change() == "updates refused":
            raise ValueError("Weights cannot be updated while LoRA is enabled")
        for layer in wrapped:
            if hasattr(layer, "w2_weight") and _change() == "updates give NaN":
                layer.w2_weight.data.fill_(float("nan"))
        stock(model, device)

    return staticmethod(restore_under_lora)


DefaultModelLoader.restore_weights_before_loading = _before_an_update(
    DefaultModelLoader.restore_weights_before_loading
)
""",
    "srt/lora/layers.py": _READ_THE_SWITCH
    + """
def _slicing(stock):
    return lambda self, A, rank, name: stock(self, A, 0 if _change() == "down A of rank 0" else rank, name)


FusedMoEWithLoRA._slice_moe_a = _slicing(FusedMoEWithLoRA._slice_moe_a)


def _unless_forgotten(stock):
    return lambda *args: None if _change() == "no buffers" else stock(*args)


RowParallelLinearWithLoRA.set_lora_info = _unless_forgotten(RowParallelLinearWithLoRA.set_lora_info)
""",
    "srt/lora/mem_pool.py": _READ_THE_SWITCH
    + """
def _one_short(stock):
    def get_embedding_lora_A_shape(self, name, *args):
        *rest, inputs = stock(self, name, *args)
        return (*rest, inputs - (_change() == f"short {name}"))

    return get_embedding_lora_A_shape


LoRAMemoryPool.get_embedding_lora_A_shape = _one_short(LoRAMemoryPool.get_embedding_lora_A_shape)
""",
    "srt/managers/scheduler.py": _READ_THE_SWITCH
    + """
def _unless_broken(stock):
    return lambda *args, **kwargs: {}["batch"] if _change() == "no engine" else stock(*args, **kwargs)


Scheduler.run_batch = _unless_broken(Scheduler.run_batch)
""",
}

NEW_BATCH_FIELD = {
    "srt/managers/schedule_batch.py": """
@dataclasses.dataclass
class ScheduleBatch(ScheduleBatch):
    lora_passes: int = 1
""",
    "srt/model_executor/forward_batch_info.py": """
def _passing_it_on(stock):
    import functools

    @functools.wraps(stock)
    def init_new(cls, batch, model_runner, *args, **kwargs):
        model_runner.lora_manager.passes = batch.lora_passes
        return stock(cls, batch, model_runner, *args, **kwargs)

    return classmethod(init_new)


ForwardBatch.init_new = _passing_it_on(ForwardBatch.init_new.__func__)
""",
    "srt/lora/lora_manager.py": """
def _in_passes(stock):
    def prepare_lora_batch(self, forward_batch):
        for _ in range(getattr(self, "passes", 1)):
            stock(self, forward_batch)

    return prepare_lora_batch


LoRAManager.prepare_lora_batch = _in_passes(LoRAManager.prepare_lora_batch)
""",
}
HARMLESS_NAMES = {"load_lora_weight_to_buffer": "fill_slot", "_fused_moe_lora_kernel": "_expert_lora_kernel"}

SLOT_0_FOR_ALL = {
    "srt/lora/backend/base_backend.py": """
def _slot_0(stock):
    def compute(*args, **kwargs):
        enabled, mapping = stock(*args, **kwargs)
        return enabled, mapping.zero_()

    return compute


_compute_moe_lora_info = _slot_0(_compute_moe_lora_info)
""",
    "srt/lora/backend/lora_registry.py": """
LORA_SUPPORTED_BACKENDS["csgvm"] = LORA_SUPPORTED_BACKENDS.pop("csgmv")
""",
}
NAMES_OF_SEAMS = {"_compute_moe_lora_info": "_route_tokens", "build_lora_hooks": "make_lora_hooks"}


def git(repository, *words):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    return subprocess.run(
        ["git", "-C", repository, *identity, *words], check=True, capture_output=True, text=True
    ).stdout.strip()
