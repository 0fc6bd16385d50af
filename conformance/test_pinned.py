"""Cases that once showed a fault."""

import pytest


@pytest.mark.cases(40)
@pytest.mark.needs("pinned")
def test_pinned_cases_conform_or_are_known(conforms):
    conforms.in_every_pinned_case()
