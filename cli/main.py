"""The `lora-conformance` command. It imports little before it has taken over Ctrl-C and the report folder."""

import argparse
import contextlib
import io
import sys
from pathlib import Path

from ..harness import errors, interrupts
from ..harness.reports import earlier

_ONLY_INFORMS = {
    *("-h", "--help", "-V", "--version", "--co", "--collect-only", "--collectonly"),
    *("--markers", "--fixtures", "--fixtures-per-test", "--setup-plan", "--setup-only"),
}
_CLEARS = {
    "run": earlier.clear_report,
    "check": earlier.clear_report,
    "replay": earlier.clear_report,
    "matrix": earlier.clear_matrix,
}


def _clear_earlier_results(words: list[str]) -> None:
    """Even if the rest of the command cannot be read, an earlier run's verdict must not pass for this one's."""
    if not words or words[0] not in _CLEARS or _ONLY_INFORMS & set(words):
        return
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--report-dir", default=None if words[0] == "replay" else earlier.DEFAULT_REPORT)
    with contextlib.suppress(argparse.ArgumentError):
        if folder := parser.parse_known_args(words)[0].report_dir:
            _CLEARS[words[0]](Path(folder))


def _execute(words: list[str]) -> int:
    _clear_earlier_results(words)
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
            code = _execute(sys.argv[1:] if words is None else words)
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
