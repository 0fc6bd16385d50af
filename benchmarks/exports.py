"""Exports the first pinned case of each open finding, and prints whether its script reproduces."""

import argparse
import contextlib
import io
import re
from pathlib import Path

from lora_conformance.harness import errors, known, targets
from lora_conformance.harness.evaluate import evaluator
from lora_conformance.harness.exports import exporting


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sglang")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("-k", default="", help="a regular expression for the findings' ids")
    arguments = parser.parse_args()
    target, findings = targets.resolve(arguments.sglang), known.load()
    with evaluator(target, arguments.device) as judge:
        for entry in findings.entries:
            if entry.applies_to(target.version or targets.PINNED) and re.search(arguments.k, entry.id):
                (folder := arguments.folder / entry.id).mkdir(parents=True, exist_ok=True)
                try:
                    with contextlib.redirect_stdout(io.StringIO()):
                        subject = exporting.examine(findings.pinned[entry.id][0], findings, judge)
                        _, verdict = exporting.export(subject, folder)
                except errors.CannotTest as error:
                    print(f"{entry.id}: {error}", flush=True)
                    continue
                lines = len((folder / "repro.py").read_text().splitlines())
                print(f"{entry.id}: {lines} lines: {verdict.partition('; wrote')[0]}", flush=True)


if __name__ == "__main__":
    main()
