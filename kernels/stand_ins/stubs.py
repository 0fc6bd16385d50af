"""Objects that stand in for SGLang's own, and ask the real class for whatever they were not given."""

import ast
import copy
import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

# The real class has the attribute, and works its value out at run time.
_COMPUTED = object()


def _literal(node: ast.expr | None, function: ast.FunctionDef) -> object:
    """A parameter of the function counts as its default."""
    if isinstance(node, ast.Name):
        given = function.args
        defaults = dict(zip(reversed(given.args), reversed(given.defaults), strict=False))
        keywords = dict(zip(given.kwonlyargs, given.kw_defaults, strict=True))
        node = {parameter.arg: value for parameter, value in (defaults | keywords).items()}.get(node.id)
    try:
        return _COMPUTED if node is None else ast.literal_eval(node)
    except ValueError:
        return _COMPUTED


def _assignments(kind: type) -> Iterator[tuple[str, object]]:
    """Each `self.name = value` of the class, the constructor's first."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    methods = [node for node in ast.iter_child_nodes(definition) if isinstance(node, ast.FunctionDef)]
    for method in sorted(methods, key=lambda method: method.name != "__init__"):
        for node in ast.walk(method):
            if isinstance(node, ast.Assign | ast.AnnAssign):
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    if isinstance(target, ast.Attribute) and ast.unparse(target.value) == "self":
                        yield target.attr, _literal(node.value, method)


@functools.cache
def initial_values(kind: type) -> dict[str, object]:
    """What an instance of the class starts with."""
    values: dict[str, object] = {}
    if dataclasses.is_dataclass(kind):
        for field in dataclasses.fields(kind):
            if field.default_factory is not dataclasses.MISSING:
                values[field.name] = field.default_factory()
            else:
                values[field.name] = _COMPUTED if field.default is dataclasses.MISSING else field.default
        return values
    for base in (base for base in kind.__mro__ if base.__module__.startswith("sglang")):
        for name, value in _assignments(base):
            if values.get(name, _COMPUTED) is _COMPUTED:
                values[name] = value
    return values


class Stub:
    """Has the given attributes. For any other it has the real class's default, method or property, if there is one."""

    def __init__(self, real: Sequence[type | None], /, **attributes: Any) -> None:
        """`real` has None for a class that this release lacks."""
        vars(self).update(attributes, stands_in_for=tuple(kind for kind in real if kind))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        for kind in self.stands_in_for:
            value = initial_values(kind).get(name, _COMPUTED)
            if value is not _COMPUTED:
                return vars(self).setdefault(name, copy.copy(value))
            member = inspect.getattr_static(kind, name, _COMPUTED)
            if member is not _COMPUTED and not inspect.ismemberdescriptor(member):
                return member.__get__(self, kind) if hasattr(member, "__get__") else member
        # SGLang may only be probing for it, with a default of its own.
        owner = next((kind.__name__ for kind in self.stands_in_for), "an object of SGLang's")
        raise AttributeError(
            f"the suite's stand-in for {owner} has no value for {name!r}", name=name, obj=self
        )


def without_init(kind: Any, **attributes: Any) -> Any:
    """An instance with SGLang's methods, but without the processes and sockets that its constructor starts."""
    instance = kind.__new__(kind)
    for name, value in initial_values(kind).items():
        if value is not _COMPUTED:
            vars(instance)[name] = copy.copy(value)
    vars(instance).update(attributes, stands_in_for=(kind,))
    return instance


def is_missing_from_a_stand_in(error: BaseException) -> bool:
    return isinstance(error, AttributeError) and "stands_in_for" in getattr(error.obj, "__dict__", ())
