"""What the engine needs on a CPU for models beyond the described families."""

from ...cases import launches
from ...cases.types import ArchitectureCase
from . import cards, images


def install(case: ArchitectureCase) -> None:
    """For good, in an engine's first process, once the model's class has been imported."""
    images.install(case)
    cards.fuse_as_on(case.gpu, launches.text_config(case).get("quantization_config"))
