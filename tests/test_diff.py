"""What counts as a changed statement, and as LoRA's own code."""

import textwrap

import pytest

from lora_conformance.harness import change
from lora_conformance.harness.change.reach import Reach
from lora_conformance.harness.search.results import PropertyResult
from lora_conformance.harness.targets import Target, base

LAYERS = '''
import math
WIDTH = 16

class Layer(Parent):
    def forward(self, x, scale=1):
        """Scales."""
        if x.is_cuda:
            x = x.half()
            x = x.pin()
        y = x * scale
        y = y + 1
        return y[:WIDTH]

    def reset(self):
        self.x = None
'''
FILE = "srt/lora/layers.py"


@pytest.fixture
def diff(tmp_path):
    def between(before, after):
        for side, files in (("before", before), ("after", after)):
            for name, text in ({"srt/lora/manager.py": "base_model.get_hidden_dim()"} | files).items():
                path = tmp_path / side / "sglang" / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        with base.of(Target(tmp_path / "after", base.PINNED, ""), str(tmp_path / "before")) as found:
            return change.of(tmp_path / "after", found)

    return between


def counted(found):
    return [one.text for one in found.statements if one.is_changed and one.is_counted]


@pytest.mark.parametrize(
    "after",
    [
        LAYERS.replace('"""Scales."""', "# Scales."),
        LAYERS.replace("x * scale", "(\n  x*scale  # so\n)"),
        LAYERS.replace("x, scale=1):", "x: 'Tensor', scale: int = 1) -> None:"),
        LAYERS.replace("import math", "import math\nif TYPE_CHECKING:\n    import torch"),
        LAYERS.replace("    ", "\t").encode(),
        b"\xef\xbb\xbf" + LAYERS.replace("\n", "\r\n").encode(),
        f"# coding: latin-1\n# \xe9{LAYERS}".encode("latin-1"),
    ],
)
def test_what_does_not_run_is_no_change(diff, after):
    assert not diff({FILE: LAYERS}, {FILE: after}).files


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("y + 1", "y + 2", ["y = y + 2"]),
        ("if x.is_cuda", "if not x.is_cuda", ["if not x.is_cuda:"]),
        ("scale=1", "scale=2", ["def forward(self, x, scale=2):"]),
        ("        y = x * scale", "            y = x * scale", ["y = x * scale"]),
        ("        y = y + 1\n", "", ["y = x * scale", "return y[:WIDTH]"]),
        ("        y = x * scale\n", "", ["if x.is_cuda:", "y = y + 1"]),
        ("            x = x.pin()\n", "", ["x = x.half()"]),
        ("y = y + 1", "logger.info('y')", ["y = x * scale"]),
        ("WIDTH = 16", "WIDTH = 8", ["WIDTH = 8", "return y[:WIDTH]"]),
        ("    def reset(self):\n        self.x = None\n", "", ["class Layer(Parent):"]),
        ("self.x = None", "pass", ["def reset(self):", "pass"]),
        ("x = x.pin()", "x = x.pin()\n            logger.info('a')\n            raise ValueError", []),
        ("    def reset", "    def later(self):\n        raise NotImplementedError\n\n    def reset", []),
        ("y = y + 1", "y = y +", [""]),
    ],
)
def test_the_statements_that_an_edit_changes(diff, old, new, expected):
    found = diff({FILE: LAYERS}, {FILE: LAYERS.replace(old, new)})
    assert found.files == {FILE}
    assert counted(found) == expected


def test_a_change_inside_a_string_is_seen(diff):
    before = 'def f():\n    return """a  # b\n    c"""\n'
    assert diff({FILE: before}, {FILE: before.replace("# b", "# d")}).files


def test_a_function_that_has_moved_only_has_to_be_entered(diff):
    found = diff({FILE: LAYERS}, {"srt/lora/moved.py": LAYERS.replace("y + 1", "y + 2")})
    inside = [one.text for one in found.statements if one.is_changed and one.function]
    assert inside == ["def forward(self, x, scale=1):", "y = y + 2", "def reset(self):"]


def test_a_table_is_one_statement_and_its_layout_none(diff):
    before = {"srt/lora/a.json": '{"a": 1}', "srt/lora/b.json": '{"a": 1}', "srt/lora/c.json": "{}"}
    found = diff(before, {"srt/lora/a.json": '{\n "a": 1\n}', "srt/lora/b.json": '{"a": 2}'})
    assert found.files == {"srt/lora/b.json", "srt/lora/c.json"}
    assert [(one.file, one.form) for one in found.statements] == [("srt/lora/b.json", "data")]


@pytest.mark.parametrize(
    ("file", "function", "is_own"),
    [
        ("srt/lora/any.py", "f", True),
        ("srt/managers/scheduler.py", "can_schedule_lora_req", True),
        ("srt/managers/scheduler.py", "exploration", False),
        ("srt/models/any.py", "get_hidden_dim", True),
        ("srt/models/any.py", "kv_lora_rank", False),
        ("srt/models/any.py", "_normalize_q_lora", False),
        ("srt/layers/any.py", "get_hidden_dim", False),
    ],
)
def test_loras_own_code(diff, file, function, is_own):
    found = diff({}, {file: f"def {function}():\n    return 1\n"})
    assert {one.is_own for one in found.statements} == {is_own}


@pytest.mark.parametrize(
    ("declared", "asked", "names"),
    [
        (
            {"srt/environ.py": "class Envs:\n    SGLANG_X = EnvBool(False)\n"},
            "envs.SGLANG_X.get()",
            ["SGLANG_X"],
        ),
        ({"srt/environ.py": "class Envs:\n    SGLANG_X = EnvInt(0)\n"}, "envs.SGLANG_X.get()", []),
        ({"srt/flags.py": "ON = get_bool_env_var('SGLANG_X')\n"}, "ON", ["SGLANG_X"]),
        ({}, "os.environ.get('SGLANG_X', '0') == '1'", ["SGLANG_X"]),
        ({}, "os.getenv('SGLANG_X')", ["SGLANG_X"]),
        ({}, "len(os.getenv('SGLANG_X', '/tmp'))", []),
        (
            {"srt/server_args.py": "class Args:\n    fast_lora: bool = False\n"},
            "args.fast_lora",
            ["fast_lora"],
        ),
    ],
)
def test_the_switches_that_a_change_adds(diff, declared, asked, names):
    assert list(diff({FILE: LAYERS}, declared | {FILE: LAYERS.replace("x.is_cuda", asked)}).switches) == names


@pytest.mark.parametrize(
    ("condition", "need"),
    [
        ("x.is_cuda", "a GPU"),
        ("_is_npu", "other hardware than an NVIDIA GPU"),
        ("envs.SGLANG_OLD.get()", "the variable SGLANG_OLD"),
        ("server_args.enable_x", "the flag --enable-x"),
        ("is_peft_available()", "the package peft"),
    ],
)
def test_a_reason_says_what_would_reach_the_line(diff, tmp_path, condition, need):
    before = LAYERS.replace("x.is_cuda", condition)
    found = diff({FILE: before}, {FILE: before.replace("x.pin()", "x.unpin()").replace("y + 1", "y + 2")})
    outside = {number for number, one in enumerate(found.statements) if one.column < 12}
    results = [PropertyResult("", reached=outside)]
    branch, vacuous = Reach(found, results, tmp_path, "cpu").as_record()["unreached"]
    assert branch["reason"] == f"no case got here from line 8, `if {condition}:`; it seems to need {need}"
    assert vacuous["reason"] == "it ran only in cases that could not have failed"
