"""Which stand-ins a case has used. docs/stand-ins.md explains each name."""

used: set[str] = set()


class StandInError(Exception):
    """A stand-in was asked for more than it can do. That is the suite's limit, never SGLang's fault."""


def note(name: str) -> None:
    used.add(name)
