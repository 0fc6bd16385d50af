"""Each route of the HTTP server serves the adapter that a request names, or turns the request down."""

from ....cases.adapter_files import adapter_name
from ....cases.observations import Call, Locus, RouteAnswer
from ....cases.types import EveryRoute
from ....cases.wording import NAMINGS, whose
from ...errors import one_line
from ...failures import Outcome


def _complaint(event: EveryRoute, call: Call, answer: RouteAnswer) -> tuple[str, str] | None:
    """What goes wrong, and the same in a sentence."""
    name = None if event.adapter is None else adapter_name(event.adapter)
    if others := answer.served - {name}:
        other = min(f"adapter {one}" if one else "base model" for one in others)
        return "serves another", f"it serves the {other}"
    # Only /v1/models promises that an adapter's own name will do.
    is_valid = name is None or (name in call.before and answer.takes_adapters and event.naming != "bare")
    if answer.status >= 500 or (is_valid and not (answer.status == 200 and answer.served)):
        return "fails", f"it answers {answer.status}: {one_line(answer.text)}"
    return None


def judge(step: int, event: EveryRoute, call: Call, outcome: Outcome) -> None:
    naming = NAMINGS[event.naming]
    for path, answer in call.routes.items():
        if complaint := _complaint(event, call, answer):
            what, sentence = complaint
            message = (
                f"step {step}: {path} is asked for the {whose(event.adapter)} by {naming}, and {sentence}"
            )
            outcome.fail("wrong-state", Locus(path, f"{what} for {naming}"), message, step=step)
        outcome.effective |= event.adapter is not None and bool(answer.served)
