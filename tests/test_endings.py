"""However a run ends, its report folder tells the truth about that run, and no process is left."""

import json
import os
import signal
import sys
import time

import psutil
import pytest

from lora_conformance.cases import files
from lora_conformance.cases.facts import facts
from lora_conformance.harness.reports import ownership

# Soon meets a fault of the pinned release, and would then go on for hours.
ENDLESS = ("run", "--sglang=1.0.1", "-k", "fallback", "--no-known", "--no-pinned", "--scale=10000")
SHORT = ("run", "--sglang=1.0.1", "-k", "fallback", "--no-known", "--no-pinned", "--scale=0.05", "-n0")
EARLIER = {"format": 1, "exit_code": 0, "target": {}, "properties": [{"verdict": "pass"}], "findings": []}


class Started:
    def __init__(self, folder, words, **options):
        # The tests themselves may run under nohup, whose ignoring of SIGHUP a run would respect.
        options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
        self.folder, self.log = folder / "conformance-report", folder / "output.txt"
        with self.log.open("wb") as log:
            self.process = psutil.Popen(
                [sys.executable, "-m", "lora_conformance.cli.main", *words],
                cwd=folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **options,
            )
        self.family = []

    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    def pages(self):
        return [(self.folder / name).read_text() for name in ("summary.md", "report.html")]

    def until(self, condition):
        while True:
            assert self.process.poll() is None, self.log.read_text()
            try:
                if found := condition():
                    self.family = self.process.children(recursive=True)
                    return found
            except (FileNotFoundError, KeyError, psutil.Error):
                pass
            time.sleep(0.02)

    def until_a_finding(self):
        self.until(lambda: any(finding["confirmed"] for finding in self.report()["findings"]))

    def child(self, word):
        return next((child for child in self.process.children() if word in " ".join(child.cmdline())), None)

    def end(self):
        """Returns the exit code, once every process of the run is gone."""
        code = self.process.wait()
        deadline = time.monotonic() + 60
        while left := [one for one in self.family if is_alive(one)]:
            assert time.monotonic() < deadline, left
            time.sleep(0.1)
        assert "Traceback" not in self.log.read_text()
        return code

    def assert_the_finding_is_kept(self):
        finding = self.report()["findings"][0]
        assert "foreign-tokens" in facts(files.load(self.folder / finding["case"]))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def start(tmp_path, pinned_release):
    """Starts a command in a folder that holds an earlier run's green report."""
    folder, started = tmp_path / "conformance-report", []
    folder.mkdir()
    (folder / "report.json").write_text(json.dumps(EARLIER))
    for name in ("summary.md", "report.html", "matrix.md"):
        (folder / name).write_bytes(ownership.sealed(b"Passed.\n"))
    (folder / "junit.xml").write_text('<testsuites><testsuite name="pytest" failures="0"/></testsuites>')

    def run(*words, **options):
        started.append(Started(tmp_path, words, **options))
        return started[-1]

    yield run
    for one in started:
        if one.process.poll() is None:
            one.process.kill()


@pytest.fixture
def with_plugin(tmp_path):
    def options(source):
        (tmp_path / "plugins").mkdir()
        (tmp_path / "plugins/meddler.py").write_text(source)
        path = os.pathsep.join(filter(None, [str(tmp_path / "plugins"), os.environ.get("PYTHONPATH")]))
        return {"env": os.environ | {"PYTHONPATH": path, "PYTEST_PLUGINS": "meddler"}}

    return options


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGHUP, "-n1"), (signal.SIGTERM, "-n0")])
def test_a_signal_keeps_the_findings_and_every_page_says_interrupted(start, number, workers):
    run = start(*ENDLESS, workers)
    run.until_a_finding()
    os.killpg(run.process.pid, number)
    assert run.end() == run.report()["exit_code"] == 130
    run.assert_the_finding_is_kept()
    assert [(entry["verdict"], entry["error"]) for entry in run.report()["properties"]] == [
        ("interrupted", None)
    ]
    assert all("Interrupted." in page and "1 property did not finish" in page for page in run.pages())


def test_after_sigkill_the_report_has_the_findings_and_says_that_it_is_not_finished(start, one_line_error):
    run = start(*ENDLESS, "-n1", "--junitxml=conformance-report/junit.xml")
    run.until_a_finding()
    code, line = one_line_error("run", "--sglang=nonsense")
    assert code == 2
    assert "another run is writing there" in line
    run.process.kill()
    run.end()
    run.assert_the_finding_is_kept()
    assert run.report()["exit_code"] is None
    assert run.report()["interrupted"] is True
    assert all("Not finished" in page for page in run.pages())
    assert not (run.folder / "junit.xml").exists()


@pytest.mark.parametrize(
    "moment",
    [
        lambda run: (run.folder / "earlier-report.json").exists(),
        lambda run: run.report()["interrupted"],
        lambda run: run.child("sys.stdin.readline"),
    ],
    ids=["during the imports", "before the target is found", "as xdist's workers start"],
)
def test_ctrl_c_in_the_first_moments_gives_no_traceback(start, moment):
    run = start(*ENDLESS, "-n2")
    run.until(lambda: moment(run))
    os.killpg(run.process.pid, signal.SIGINT)
    assert run.end() == run.report()["exit_code"] == 130


def test_a_signal_after_the_last_property_costs_nothing(start, with_plugin):
    plugin = """
import os, signal, pytest

@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_sessionfinish():
    os.kill(os.getpid(), signal.SIGTERM)
    return (yield)
"""
    run = start(*SHORT, **with_plugin(plugin))
    assert run.end() == 1
    assert run.report()["exit_code"] == 1
    assert run.report()["interrupted"] is False
    run.assert_the_finding_is_kept()


def test_a_killed_xdist_worker_leaves_its_property_in_the_report(start):
    run = start(*[word for word in ENDLESS if word != "--no-known"], "-n1")
    run.until_a_finding()
    run.child("sys.stdin.readline").kill()
    assert run.end() == 125
    (entry,) = run.report()["properties"]
    assert entry["verdict"] == "error"
    assert "worker that ran it died" in entry["error"]
    run.assert_the_finding_is_kept()
    assert all("no pass" in page and "worker that ran it died" in page for page in run.pages())


def test_a_killed_fork_server_is_named_as_the_cause(start):
    run = start(*SHORT)
    run.until(lambda: run.child("fork_server")).kill()
    assert run.end() == 125
    assert "was killed from outside by SIGKILL" in run.report()["properties"][0]["error"]


def test_a_full_disk_gets_one_line_and_the_case_is_printed(start, with_plugin):
    plugin = """
import errno, pathlib

def pytest_collection_finish():
    stock = pathlib.Path.write_bytes

    def write_bytes(path, data):
        if "conformance-report" in path.parts:
            raise OSError(errno.ENOSPC, "No space left on device")
        return stock(path, data)

    pathlib.Path.write_bytes = write_bytes
"""
    run = start(*SHORT, **with_plugin(plugin))
    assert run.end() == 1
    lines = run.log.read_text().splitlines()
    assert len([line for line in lines if "No space left on device" in line]) == 1
    assert run.report()["exit_code"] is None
    case = next(line.partition("here is its file: ")[2] for line in lines if "here is its file: " in line)
    assert json.loads(case)["case"]["type"] == "mapping"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("run", "--sglang", "nonsense"), "is not a release"),
        (("run", "--scale", "0"), "--scale must be a number above 0"),
        (("run", "--minutes", "soon"), "--minutes must be"),
        (("run", "--compile-for", "h100"), "not a GPU architecture"),
        (("run", "-k", "a and ("), "is no expression"),
        (("run", "no_such_file.py"), "there is no file"),
        (("run", "--profile", "slow"), "invalid choice"),
        (("run", "--no-such-flag"), "unrecognized arguments"),
        (("check", "--model", "./nowhere.json"), "cannot read"),
        (("check",), "--model"),
        (("replay", "nowhere.json", "--report-dir", "conformance-report"), "cannot read"),
    ],
)
def test_bad_input_gets_one_line_and_no_earlier_verdict_stands(start, words, cause):
    run = start(*words)
    assert run.end() == 2
    (line,) = run.log.read_text().splitlines()
    assert cause in line
    assert json.loads((run.folder / "earlier-report.json").read_text()) == EARLIER
    if (run.folder / "report.json").exists():
        assert run.report()["exit_code"] == 2
        assert cause in run.report()["error"]
    assert not any("Passed." in page.read_text() for page in run.folder.glob("[sr]*.[mh]*"))


def test_listing_the_properties_leaves_the_report_alone(start):
    run = start("run", "--collect-only", "-q")
    assert (run.end(), run.report()) == (0, EARLIER)


def test_a_killed_matrix_takes_its_child_run_along(start):
    run = start("matrix", "--from=1.0.1", "--profile=nightly", "-k", "fallback")
    run.until(lambda: json.loads((run.folder / "1.0.1/report.json").read_text())["unfinished"])
    run.process.kill()
    run.end()
    assert "Not finished" in (run.folder / "matrix.md").read_text()
    assert json.loads((run.folder / "1.0.1/report.json").read_text())["exit_code"] == 130
