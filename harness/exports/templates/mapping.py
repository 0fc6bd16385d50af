"""Calls the function that gives each token its adapter's slot."""

import unittest

import torch
from sglang.srt.lora.backend.base_backend import _compute_moe_lora_info

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The LoRA rank in each slot.
RANKS = [1]
# The length of the buffer that all calls reuse, as under a graph. With 0, each call allocates.
BUFFER = 0
# "allowed" has, for each token, the slots that are right. -1 is for no adapter.
CALLS = [{"starts": [0, 1], "slots": [0], "longest": 1, "allowed": [[0]]}]


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


class TestLoRATokenMapping(unittest.TestCase):
    def test_each_token_gets_its_slot(self):
        buffers = (integers([0] * len(RANKS)), integers([-1] * BUFFER)) if BUFFER else (None, None)
        for call in CALLS:
            starts, slots, allowed = integers(call["starts"]), integers(call["slots"]), call["allowed"]
            _, got = _compute_moe_lora_info(
                len(allowed), starts, integers(RANKS), slots, *buffers, max_len=call["longest"]
            )
            print(f"expected one of {allowed}, got {got.tolist()}")
            for slot, right_slots in zip(got.tolist(), allowed, strict=True):
                self.assertIn(slot, right_slots)


if __name__ == "__main__":
    unittest.main()
