"""Builds a model in its weights' true format, as on a named card, on tensors that hold no values."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ..bridge.features import Absent, MovedSeam, around, call, need
from . import cards, packing
from .usage import note

# The methods that could not finish loading in this process.
_unfinished: set[str] = set()


def _quantizes(method: Any) -> bool:
    return method is not None and "Unquantized" not in type(method).__name__


def is_quantized(layer: Any) -> bool:
    return _quantizes(getattr(layer, "quant_method", None))


def choose_as_on(card: str) -> None:
    """From now on SGLang turns formats into others, such as AWQ into Marlin's, as it would on the card."""
    with cards.pretending(card):
        cards.offer_its_formats()
    kind = need("ModelConfig", "sglang.srt.configs.model_config")
    kind._verify_quantization = cards.pretending(card)(kind._verify_quantization)


def config_for(card: str, model_config: Any, load_config: Any) -> Any:
    """SGLang's own, which picks each layer's method and runner as on that card. None for plain weights."""
    if not model_config.quantization:
        return None
    packing.require_package(str(model_config.quantization))
    with cards.pretending(card):
        config = call(
            need("_get_quantization_config", "sglang.srt.model_loader.loader"), model_config, load_config
        )
    if config is None:
        return None

    @around(type(config), "get_quant_method")
    def get_quant_method(stock: Any, *args: Any, **kwargs: Any) -> Any:
        with cards.pretending(card):
            method = stock(*args, **kwargs)
        for name in ("create_weights", "create_moe_runner") if _quantizes(method) else ():
            if hasattr(method, name):
                setattr(method, name, cards.pretending(card)(getattr(method, name)))
        return method

    return config


@contextlib.contextmanager
def building(quantization: Any) -> Iterator[None]:
    """A format may ask for a GPU in more ways than the card's stand-in answers, so its failure here says little."""
    try:
        yield
    except Exception as error:
        if quantization is None:
            raise
        raise Absent(f"{type(error).__name__}: {error}", is_environment=True) from None


def finish_loading(card: str, model: Any) -> None:
    """Each method then rearranges its weights, which for some takes a CUDA kernel."""
    with contextlib.suppress(MovedSeam):
        packing.repack_by_shapes()
    for module in model.modules():
        if is_quantized(module):
            try:
                with cards.pretending(card):
                    module.quant_method.process_weights_after_loading(module)
            except Exception:
                note("weights-as-saved")
                _unfinished.add(type(module.quant_method).__name__)


@contextlib.contextmanager
def doubting_unfinished_weights() -> Iterator[None]:
    """LoRA may trip over weights that were not rearranged. A method that a format lacks, it lacks on a GPU too."""
    try:
        yield
    except Exception as error:
        is_of_the_format = (
            isinstance(error, AttributeError) and ".quantization." in type(error.obj).__module__
        )
        lacks_a_method = is_of_the_format and str(getattr(error, "name", "")).startswith("get_")
        if _unfinished and not (lacks_a_method or isinstance(error, NotImplementedError)):
            raise Absent(
                f"{min(_unfinished)} needs a GPU to rearrange its weights", is_environment=True
            ) from None
        raise
