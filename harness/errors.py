"""How a command ends."""

CONFORMS = 0
FINDING = 1
BAD_USAGE = 2
CANNOT_TEST = 125
INTERRUPTED = 130


class CannotTest(Exception):
    """The suite cannot do its job here. The message is one line that names the cause."""


def printable(text: str) -> str:
    """Keeps text from a file or from SGLang from steering the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def one_line(error: object) -> str:
    return printable(" ".join(str(error).split()))
