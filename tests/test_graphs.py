"""A graph is given only batches that a server could give it."""

import pytest

from lora_conformance.cases.types import Adapter, Batch, Request, Server, ServingCase


@pytest.mark.parametrize(
    ("lengths", "verdict"), [((1, 0), "absent"), ((0, 1), "absent"), ((1, 1), "pass"), ((0, 2), "pass")]
)
def test_sglang_is_not_blamed_for_more_requests_than_tokens_in_a_prefill_graph(judge, lengths, verdict):
    case = ServingCase(
        "layers",
        server=Server(backend="triton", graph_tokens=sum(lengths)),
        adapters=(Adapter(targets=("o_proj",)),),
        steps=(Batch(tuple(map(Request, (None, 0), lengths))),),
    )
    assert judge.evaluate(case).verdict == verdict
