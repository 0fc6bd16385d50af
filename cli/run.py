"""Run the properties."""

import argparse

from ..harness import suite

_OPTIONS = (
    "--sglang SPEC, --base SPEC|none, --device cpu|cuda, --profile smoke|ci|change|nightly|gpu, --seed N, "
    "--report-dir DIR, --no-known, --no-pinned, --known FILE, --shapes FILE, --minutes N, --scale N, "
    "--compile-for ARCH, --allow-unreached, --annotations, "
    "--server URL with --model, --adapter DIR and --shared-folder DIR, "
    "--lf, files with your own properties, and pytest's own, such as -n, -k, -x, -s, -v and --junitxml"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("passed_on", nargs="*", metavar="OPTION", help=_OPTIONS)


def execute(arguments: argparse.Namespace) -> int:
    return suite.run(arguments.passed_on)
