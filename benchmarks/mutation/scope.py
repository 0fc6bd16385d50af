"""Which of SGLang's files are mutated, and which of their lines need hardware."""

import ast
import re
import tomllib
from pathlib import Path

SETTINGS = tomllib.loads(Path(__file__).with_name("scope.toml").read_text())


def _matching(root: Path, patterns: list[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in (root / "sglang").glob(pattern)})


def mutated_files(root: Path) -> list[Path]:
    return _matching(root, SETTINGS["mutated"])


def traced_files(root: Path) -> list[Path]:
    return _matching(root, SETTINGS["mutated"] + SETTINGS["also_traced"])


def _span(nodes: list[ast.stmt]) -> range:
    return range(nodes[0].lineno, (nodes[-1].end_lineno or 0) + 1)


def hardware_lines(path: Path) -> set[int]:
    rules, lines = SETTINGS["needs_hardware"], set[int]()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.FunctionDef) and any(
            re.fullmatch(rule, node.name) for rule in rules["functions"]
        ):
            lines.update(_span(node.body))
        if isinstance(node, ast.If) and any(
            re.fullmatch(rule, ast.unparse(node.test)) for rule in rules["conditions"]
        ):
            lines.update(_span(node.body))
    return lines


def function_lines(path: Path) -> set[int]:
    """All other lines run once, on import."""
    functions = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.FunctionDef)]
    return {line for function in functions for line in _span(function.body)}
