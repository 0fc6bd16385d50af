"""Which of SGLang's files are mutated, and which of their lines need hardware."""

import ast
import re
import tomllib
from pathlib import Path

SETTINGS = tomllib.loads(Path(__file__).with_name("scope.toml").read_text())
Function = ast.FunctionDef | ast.AsyncFunctionDef


def _matching(root: Path, patterns: list[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in (root / "sglang").glob(pattern)})


def mutated_files(root: Path) -> list[Path]:
    return _matching(root, SETTINGS["mutated"] + SETTINGS["mutated_in_part"])


def _span(nodes: list[ast.stmt]) -> range:
    return range(nodes[0].lineno, (nodes[-1].end_lineno or 0) + 1)


def hardware_lines(path: Path) -> set[int]:
    rules, lines = SETTINGS["needs_hardware"], set[int]()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, Function) and any(re.fullmatch(rule, node.name) for rule in rules["functions"]):
            lines.update(_span(node.body))
        if isinstance(node, ast.If) and any(
            re.fullmatch(rule, ast.unparse(node.test)) for rule in rules["conditions"]
        ):
            lines.update(_span(node.body))
    return lines


def _lines_about_lora(tree: ast.Module) -> set[int]:
    lines = set[int]()
    for node in ast.walk(tree):
        if isinstance(node, Function):
            text, span = node.name, _span(node.body)
        elif isinstance(node, ast.If | ast.While):
            text, span = ast.unparse(node.test), range(node.lineno, _span(node.body).stop)
        elif isinstance(node, ast.stmt) and not hasattr(node, "body"):
            text, span = ast.unparse(node), _span([node])
        else:
            continue
        if "lora" in text.lower():
            lines.update(span)
    return lines


def counted_lines(path: Path, root: Path) -> set[int]:
    """Those inside functions. All others run once, on import."""
    tree = ast.parse(path.read_text())
    lines = {line for node in ast.walk(tree) if isinstance(node, Function) for line in _span(node.body)}
    return lines & _lines_about_lora(tree) if path in _matching(root, SETTINGS["mutated_in_part"]) else lines
