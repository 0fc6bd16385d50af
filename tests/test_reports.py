"""What users read and store: the matrix, the page, and the options of a run."""

import json
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from execnet.script import socketserver

from lora_conformance.harness.errors import printable
from lora_conformance.harness.reports import page, tables, text

NASTY = "<script>alert(1)</script> | `x` \x1b[2J"


def test_users_text_stays_text_on_the_page_and_in_markdown():
    cell = page.Cell("finding", NASTY, [NASTY], NASTY, ["x."], NASTY, NASTY)
    table = page.Table(NASTY, [NASTY], {NASTY: {NASTY: cell}}, [NASTY])
    html = page.as_html(table)
    assert "<script" not in html
    assert "http" not in html
    assert html.count('class="wrong"/>') == 1
    assert r"| \<script\>alert(1)\</script\> \| \`x\` \\x1b\[2J | X |" in tables.as_markdown(table)
    assert "\x1b" not in tables.as_text(table) + printable(NASTY)


def test_a_replay_command_survives_the_shell():
    words = shlex.split(text.replay_command("-my report/$(id).json", "/a tree; ls"))
    assert words == ["lora-conformance", "replay", "./-my report/$(id).json", "--sglang", "/a tree; ls"]


def test_the_matrix_shows_where_a_fault_was_fixed(command, tmp_path):
    case = Path(__file__).parents[1] / "fixtures/pinned/failed-load-kept.json"
    done = command("matrix", "--from", "0.5.23", "--to", "1.0.1", case)
    assert done.returncode == 0, done.stderr
    assert "| failed-load-kept | k | . |" in (tmp_path / "conformance-report/matrix.md").read_text()
    assert "--sglang 0.5.23" in (tmp_path / "conformance-report/matrix.html").read_text()


def test_a_remote_workers_findings_come_back_into_one_report(command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    (tmp_path / "remote").mkdir()
    with subprocess.Popen(
        [sys.executable, "-u", socketserver.__file__, address],
        cwd=tmp_path / "remote",
        stdout=subprocess.PIPE,
    ) as server:
        server.stdout.readline()
        done = command(
            "run",
            "--sglang=1.0.1",
            "--dist=load",
            f"--tx=socket={address}",
            "-k",
            "fallback",
            "--profile=smoke",
            "--no-known",
        )
        server.kill()
    assert done.returncode == 1, done.stdout + done.stderr
    report = json.loads((tmp_path / "conformance-report/report.json").read_text())
    assert report["findings"]
    assert all(
        (tmp_path / "conformance-report" / finding["case"]).is_file() for finding in report["findings"]
    )


def test_nightly_takes_a_time_budget_and_a_new_seed_even_under_ci(command, tmp_path):
    done = command("run", "--profile=nightly", "--minutes=0.01", "-k", "fallback", "-n0", CI="true")
    report = json.loads((tmp_path / "conformance-report/report.json").read_text())
    assert done.returncode == 0
    assert report["seed"] != 0
    assert report["properties"][0]["cases"] > 0


@pytest.mark.parametrize(
    ("words", "code"),
    [
        (("--profile", "slow"), 2),
        (("--profile", "gpu"), 2),
        (("--scale", "0"), 2),
        (("-k", "no_such_property", "-n0"), 125),
    ],
)
def test_a_run_that_checks_nothing_is_no_pass(command, words, code):
    done = command("run", *words)
    assert done.returncode == code
    assert "Traceback" not in done.stdout + done.stderr
