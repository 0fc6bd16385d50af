"""Gets distinct cases out of a Hypothesis test, in rounds."""

import functools
import hashlib
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import hypothesis
from hypothesis.database import ExampleDatabase
from hypothesis.errors import StopTest, UnsatisfiedAssumption
from packaging.version import Version

from ..cases.inputs import BadInput
from ..cases.recipes import Recipe
from ..cases.types import Case

# Hypothesis remembers every example of a run. Short runs keep memory flat.
_ROUND = 400
# Hypothesis opens a run with its simplest examples. A short profile would see nothing else.
_OPENING = 50
_FIRST_TO_READ_LOCAL_FILES = Version("6.131.9")
_SETTINGS, _SEED = "_hypothesis_internal_use_settings", "_hypothesis_internal_use_seed"
_HAS_SETTINGS = "_hypothesis_internal_settings_applied"
_REFUSED_SETTINGS = {
    "deadline": "its cases run after they are drawn. Use --minutes to limit a run",
    "database": "findings are saved in the report folder, and the next run tries them first",
    "backend": "use --seed for other cases",
}


class _Enough(BaseException):
    """Not an Exception, which Hypothesis would take for a failure and shrink."""


def settings() -> hypothesis.settings:
    """Spelled out in full, because Hypothesis changes its defaults when CI is set."""
    return hypothesis.settings(
        max_examples=20 * _ROUND,
        phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        stateful_step_count=10,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


def _own_settings(test: Any) -> dict[str, Any]:
    """What the test's `@settings` sets."""
    if not getattr(test, _HAS_SETTINGS, False):
        return {}
    own, usual = getattr(test, _SETTINGS), hypothesis.settings.default
    names = (name for name in ("max_examples", "phases", "deadline", "backend") if hasattr(own, name))
    given = {name: getattr(own, name) for name in names if getattr(own, name) != getattr(usual, name)}
    # Its property would make up a default.
    database = vars(own).get("_database", vars(own).get("database"))
    return given | {"database": isinstance(database, ExampleDatabase)}


def examples_asked(test: Any) -> int:
    """The `max_examples` of the test's `@settings`, or else Hypothesis's usual number."""
    return int(_own_settings(test).get("max_examples", 100))


def own_seed(test: Any, default: int) -> int:
    """The test's `@seed`, if it has one."""
    own = getattr(test, _SEED, None)
    return default if own is None else int(own)


@contextmanager
def configured(test: Any, drawer: "Drawer") -> Iterator[None]:
    """Sets the test's settings and seed for one round. Hypothesis's own decorators apply only once."""
    if not hasattr(test, "hypothesis"):
        yield
        return
    _require(test, _SETTINGS)
    _require(test, _SEED)
    _require(hypothesis.settings()(lambda: None), _HAS_SETTINGS)
    own, inner = _own_settings(test), test.hypothesis.inner_test
    for name, instead in _REFUSED_SETTINGS.items():
        if own.get(name):
            raise BadInput(f"@settings({name}=...) does not apply to a property: {instead}")
    phases = [
        phase
        for phase in (*settings().phases, hypothesis.Phase.shrink)
        if phase in own.get("phases", [phase])
    ]

    @functools.wraps(inner)
    def watched(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            return inner(*args, **kwargs)
        except BaseException as error:
            drawer.has_failed |= not isinstance(error, _Enough | UnsatisfiedAssumption | StopTest)
            raise

    chosen = hypothesis.settings(settings(), phases=phases, report_multiple_bugs=False)
    with (
        mock.patch.dict(vars(getattr(test, "__func__", test)), {_SETTINGS: chosen, _SEED: drawer.seed}),
        mock.patch.object(test.hypothesis, "inner_test", watched),
    ):
        yield


def _is_explicit() -> bool:
    """An `@example`, or a case that a test gives with no Hypothesis at all."""
    return not hypothesis.currently_in_test_context() or hypothesis.control.current_build_context().is_final


def _require(owner: object, name: str) -> None:
    """Without one of Hypothesis's private names, a seed would quietly give other cases."""
    if not hasattr(owner, name):
        version = hypothesis.__version__
        raise BadInput(
            f"Hypothesis {version} has no {name}, which the suite needs; install an older Hypothesis"
        )


def _patched(module: str, name: str, value: object) -> AbstractContextManager[object]:
    try:
        owner = pkgutil.resolve_name(f"hypothesis.internal.conjecture.{module}")
    except (ImportError, AttributeError):
        owner = None
    _require(owner, name)
    return mock.patch.object(owner, name, value)


def _without_variations() -> AbstractContextManager[object]:
    """Hypothesis follows each example with near copies of it, and has no setting against that."""
    return _patched("engine:ConjectureRunner", "generate_mutations_from", lambda *_: None)


@contextmanager
def _without_local_constants() -> Iterator[None]:
    """Hypothesis also draws the numbers that it finds in loaded source files, unless they are in site-packages.

    A seed would then give other cases in a checkout than from a wheel.
    """
    with ExitStack() as stack:
        if Version(hypothesis.__version__) >= _FIRST_TO_READ_LOCAL_FILES:
            none = pkgutil.resolve_name("hypothesis.internal.constants_ast:Constants")()
            stack.enter_context(_patched("providers", "_get_local_constants", lambda: none))
            stack.enter_context(_patched("providers", "CONSTANTS_CACHE", {}))
        yield


class Drawer:
    def __init__(self, name: str, seed: int) -> None:
        self._name, self._seed = name, seed
        self._seen: set[int] = set()
        self._round: list[Case | Recipe] = []
        self._opening: list[Case | Recipe] = []
        self._wanted = 0
        self._explicit: dict[Case | Recipe, None] = {}
        # The test's own code has raised. What Hypothesis draws from then on is for shrinking that.
        self.has_failed = False
        # The seed of the current round.
        self.seed = 0

    def offer(self, case: Case | Recipe) -> None:
        if self.has_failed:
            return
        if _is_explicit():
            self._explicit[case] = None
        elif len(self._round) >= self._wanted:
            # Only now, so that the test has run to its end for every case that was taken.
            raise _Enough
        elif len(self._opening) < _OPENING:
            self._opening.append(case)
        elif hash(case) not in self._seen:
            self._seen.add(hash(case))
            self._round.append(case)

    def rounds(
        self, generate: Callable[[], object], total: int | None, skipped: int = 0
    ) -> Iterator[list[Case | Recipe]]:
        """`generate` runs the test with `self.seed`, and the test calls `offer`."""
        number = 0
        while total is None or len(self._seen) < total:
            self.seed = int.from_bytes(
                hashlib.sha256(f"{self._seed}/{self._name}/{number}".encode()).digest()[:8]
            )
            self._round, self._wanted = [], min(_ROUND, total - len(self._seen)) if total else _ROUND // 8
            self._opening = []
            try:
                with _without_variations(), _without_local_constants():
                    generate()
                is_used_up = True
            except _Enough:
                is_used_up = False
            if not number and self._explicit and not skipped:
                yield list(self._explicit)
            if is_used_up:
                yield list(dict.fromkeys(self._round + self._opening[::-1]))[skipped : self._wanted]
                return
            yield self._round[skipped:]
            number, skipped = number + 1, max(0, skipped - len(self._round))
