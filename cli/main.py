"""The `lora-conformance` command. It imports little before it has taken over Ctrl-C and the report folder."""

import argparse
import contextlib
import io
import sys
from pathlib import Path

from ..harness import errors, interrupts
from ..harness.reports import ownership

_ONLY_INFORMS = {
    *("-h", "--help", "-V", "--version", "--co", "--collect-only", "--collectonly"),
    *("--markers", "--fixtures", "--fixtures-per-test", "--setup-plan", "--setup-only"),
}
_WRITES = {**dict.fromkeys(("run", "check", "replay"), ownership.OF_A_RUN), "matrix": ownership.OF_A_MATRIX}


def _earlier_folder(words: list[str]) -> contextlib.AbstractContextManager[None]:
    """Even if the rest of the command cannot be read, an earlier run's verdict must not pass for this one's."""
    if words and words[0] in _WRITES and not _ONLY_INFORMS & set(words):
        parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
        parser.add_argument(
            "--report-dir", default=None if words[0] == "replay" else ownership.DEFAULT_REPORT
        )
        with contextlib.suppress(argparse.ArgumentError):
            if (folder := parser.parse_known_args(words)[0].report_dir) and Path(folder).is_dir():
                return ownership.taken_over(Path(folder), _WRITES[words[0]])
    return contextlib.nullcontext()


def _execute(words: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not cost the verdict.
        sys.stdout.reconfigure(errors="backslashreplace")
    from ..harness import environment

    if not _ONLY_INFORMS & set(words):
        # Before the imports, which a package that is too old would break with a puzzling message.
        environment.require_supported()
    from . import commands

    return commands.dispatch(words)


def main(words: list[str] | None = None) -> int:
    with interrupts.taken_over(for_good=words is None):
        try:
            words = sys.argv[1:] if words is None else words
            with _earlier_folder(words):
                code = _execute(words)
            interrupts.hold()
        except (Exception, KeyboardInterrupt) as error:
            interrupts.hold()
            if errors.wants_traceback(error):
                raise
            if not isinstance(error, BrokenPipeError):
                errors.complain(errors.cause_of(error))
            code = errors.exit_code_for(error)
        errors.flush_output()
    return code


if __name__ == "__main__":
    sys.exit(main())
