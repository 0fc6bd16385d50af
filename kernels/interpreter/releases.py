"""The releases of Triton that the speed-up is known to be right for. Importing this does not import Triton."""

ACCELERATED_TRITON = ("3.5", "3.6", "3.7", "3.8", "3.9")


def is_accelerated(triton_version: str) -> bool:
    return ".".join(triton_version.split(".")[:2]) in ACCELERATED_TRITON
