"""Every architecture that the target registers and transformers can build, with adapters as PEFT saves them.

Each tensor is applied or cleanly refused, and nothing else is wrapped.
"""

import pytest
from hypothesis import given

from lora_conformance.strategies import architectures

pytestmark = [pytest.mark.needs("cpu"), pytest.mark.not_in_smoke]


@pytest.mark.cases(8)
@given(recipe=architectures.twin_recipes())
def test_any_architecture_serves_pefts_adapter(conforms, recipe):
    """With tied embeddings, layers of differing sizes, and an image for a vision-language model."""
    conforms.on_an_architecture(recipe)


@pytest.mark.cases(4)
@given(recipe=architectures.start_up_recipes())
def test_any_architecture_starts_at_its_true_widths(conforms, recipe):
    """With the MoE runner and the fusion that SGLang picks for a card."""
    conforms.on_an_architecture(recipe)


@pytest.mark.cases(4)
@given(recipe=architectures.plain_recipes())
def test_a_folder_as_a_trainer_leaves_it_is_served_or_refused(conforms, recipe):
    """With a whole LM head or embedding table, tensors that were never gathered, or the merged model."""
    conforms.with_each_kind_of_folder(recipe)


@pytest.mark.cases(60)
@given(recipe=architectures.quantized_start_up_recipes())
def test_any_quantization_method_starts_with_lora(conforms, recipe):
    """Or says that it cannot. There are more recipes than methods, so that a new method runs too."""
    conforms.with_each_quantization_method(recipe)
