"""Judges the installed packages by their metadata, without importing any of them."""

import importlib.util
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from ..kernels.interpreter.releases import ACCELERATED_TRITON, is_accelerated
from .errors import CannotTest


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        # Triton also comes as pytorch-triton, triton-rocm and more. This search is slow, so it comes last.
        providers = metadata.packages_distributions().get(package)
        return metadata.version(providers[0]) if providers else None


def _shortfall(floor: Requirement) -> str | None:
    installed = _installed_version(floor.name)
    if installed is None:
        # A source tree on the path has no metadata, and gets the benefit of the doubt.
        return None if importlib.util.find_spec(floor.name) else f"{floor.name} is not installed"
    try:
        # A nightly or a vendor's build counts as the release that it leads to.
        release = Version(installed).base_version
    except InvalidVersion:
        return None
    return None if release in floor.specifier else f"{floor.name} {installed} is too old"


def require_supported() -> None:
    """Raises CannotTest if a package is below its floor in pyproject.toml."""
    requirements = map(Requirement, metadata.requires("lora-conformance") or ())
    floors = [entry for entry in requirements if entry.specifier and not entry.marker]
    unmet = {str(floor): shortfall for floor in floors if (shortfall := _shortfall(floor))}
    if unmet:
        raise CannotTest(f"{', '.join(unmet.values())}; the suite needs {', '.join(unmet)}")


def interpreter_note() -> str | None:
    """What a run's header says when kernels will run slowly."""
    triton = _installed_version("triton")
    # With no metadata, only a worker can tell.
    if triton is None or is_accelerated(triton):
        return None
    known = f"{ACCELERATED_TRITON[0]} to {ACCELERATED_TRITON[-1]}"
    return (
        f"The interpreter's speed-up is off on Triton {triton}, so kernels run slowly. It supports {known}."
    )
