"""Which stand-ins a case has used. docs/coverage.md explains each name."""

used: set[str] = set()
# The import is done once, and every case runs on it.
_LASTING = {"missing-packages", "device-test"}


class StandInError(Exception):
    """A stand-in was asked for more than it can do. That is the suite's limit, never SGLang's fault."""


def note(name: str) -> None:
    used.add(name)


def begin_case() -> None:
    used.intersection_update(_LASTING)
