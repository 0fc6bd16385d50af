"""Faults of a running server. Each maps a file to code of ours that goes at its end, and a file says which is on."""

_SWITCH = """
def _fault():
    import pathlib, sglang

    switch = pathlib.Path(sglang.__file__).with_name("fault")
    return switch.read_text() if switch.exists() else ""
"""
SWITCHED_FAULTS = {
    "srt/lora/lora.py": _SWITCH
    + """
def _spoiling(stock):
    def normalize(self):
        for layer in self.layers:
            for key, weight in list(layer.weights.items()):
                if _fault() == "drops a KV head's V" and "v_proj.lora_B" in key:
                    layer.weights[key] = torch.cat((weight[: len(weight) // 2], weight[len(weight) // 2 :] * 0))
                if _fault() == "drops an expert" and ".experts.3." in key:
                    layer.weights[key] = weight * 0
                if _fault() == "up takes the gate's A" and ".up_proj.lora_A" in key:
                    layer.weights[key] = layer.weights[key.replace("up_proj", "gate_proj")]
        stock(self)
        self.scaling = 1.0 if _fault() == "ignores the scale" else self.scaling

    return normalize


LoRAAdapter._normalize_weights = _spoiling(LoRAAdapter._normalize_weights)
""",
    "srt/lora/lora_manager.py": _SWITCH
    + """
def _misrouting(stock):
    def prepare(self, batch, *args, **kwargs):
        if _fault() == "gives all the last request's adapter":
            batch.lora_ids = [batch.lora_ids[-1]] * len(batch.lora_ids)
        stock(self, batch, *args, **kwargs)
        if _fault() == "decodes at half the scale" and batch.forward_mode.is_decode():
            self.lora_backend.batch_info.scalings.mul_(0.5)

    return prepare


LoRAManager.prepare_lora_batch = _misrouting(LoRAManager.prepare_lora_batch)
""",
    "srt/lora/mem_pool.py": _SWITCH
    + """
def _keeping(stock):
    def load(self, uid, slot, adapter, *args):
        before = [layer[slot].clone() for layer in self.B_buffer["o_proj"]]
        stock(self, uid, slot, adapter, *args)
        if _fault() == "adds what the slot held" and adapter:
            for layer, held in zip(self.B_buffer["o_proj"], getattr(self, "_held", before)):
                own = layer[slot].clone()
                layer[slot] += held
                held.copy_(own)
            self._held = getattr(self, "_held", before)
        if _fault() == "halves B at each fetch" and adapter:
            for layer in adapter.layers:
                layer.weights = {key: w / 2 if "lora_B" in key else w for key, w in layer.weights.items()}
                layer.pinned_weights.clear()

    return load


LoRAMemoryPool.load_lora_weight_to_buffer = _keeping(LoRAMemoryPool.load_lora_weight_to_buffer)
""",
}
