"""How much each profile searches."""

from dataclasses import dataclass, replace

from ...strategies.space import FEW_SPECIALISATIONS, Space
from .property import Effort


@dataclass(frozen=True)
class Profile:
    # Cases for each property, as a share of what it asks for in `ci`.
    share: float
    effort: Effort
    # Kernel specialisations that the compile check builds.
    compilations: int
    # A time budget, in place of a number of cases.
    minutes: float | None = None

    def cases(self, asked: int, scale: float) -> int:
        return max(min(asked, 2), round(asked * self.share * scale))


PROFILES = {
    "smoke": Profile(1 / 30, Effort(reductions=25, findings=3), compilations=0),
    "ci": Profile(1, Effort(reductions=120), compilations=24),
    "change": Profile(1, Effort(60, findings=3, minds_only_the_change=True), compilations=24, minutes=3),
    "nightly": Profile(1, Effort(reductions=400, findings=20), compilations=200, minutes=60),
    "gpu": Profile(1 / 10, Effort(reductions=25, findings=3), compilations=0),
}


def space_for(profile: str, device: str) -> Space:
    short = profile == "gpu" or (profile in ("smoke", "change") and device == "cuda")
    return replace(FEW_SPECIALISATIONS if short else Space(), has_a_gpu=device == "cuda")
