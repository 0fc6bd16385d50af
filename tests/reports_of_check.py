"""Reads what `check` has written to the default report folder."""

import json


def report_in(folder):
    return json.loads((folder / "conformance-report/report.json").read_text())


def statuses_in(folder):
    tensors = report_in(folder)["check"]["tensors"]
    return {name: {line["status"]: line["tensors"] for line in lines} for name, lines in tensors.items()}
