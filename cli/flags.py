"""Flags that several commands share."""

import argparse
from pathlib import Path

from ..harness import known
from ..harness.reports.ownership import DEFAULT_REPORT


def add_sglang(parser: argparse.ArgumentParser) -> None:
    about = (
        "a release, a wheel file, a directory or 'installed' (default: installed, else the pinned release)"
    )
    parser.add_argument("--sglang", metavar="SPEC", help=about)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")


def add_report_dir(parser: argparse.ArgumentParser, default: str | None = DEFAULT_REPORT) -> None:
    about = "where the report and its cases go" + (f" (default: {default})" if default else "")
    parser.add_argument("--report-dir", metavar="DIR", type=Path, default=default, help=about)


def add_known(parser: argparse.ArgumentParser) -> None:
    about = "a known-findings file to use in place of the built-in one"
    parser.add_argument("--known", metavar="FILE", type=Path, default=known.BUILT_IN, help=about)
