"""`data_parallel_rank`, as ATOM's router sends it: a field at the top level of the body."""

import pytest

from tests.server.tools import HELLO, long_model, refusal
from tests.support.processes import Service

BODIES = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 1},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1},
    "/generate": {"text": "Hello", "sampling_params": {"max_new_tokens": 1}},
}


@pytest.mark.parametrize("path", BODIES)
def test_a_rank_that_the_server_lacks_is_refused(server, path):
    assert server.json(path, BODIES[path] | {"data_parallel_rank": 0})
    for rank in (5, -1, "0"):
        assert refusal(server, path, BODIES[path] | {"data_parallel_rank": rank}) == (
            400,
            "data_parallel_rank",
        )


@pytest.mark.slow
def test_a_rank_and_a_conversation_reach_their_replica_through_the_router():
    with (
        Service("serve", long_model(), "-dp", 2, "--threads", 1, "--num-kv-blocks", 500) as server,
        Service("route", "--worker", server.url) as router,
    ):
        # ATOM's router reads the number of ranks from the first of these, or else from the second.
        assert [server.json(path)["dp_size"] for path in ("/server_info", "/kv_transfer_info")] == [2, 2]
        for path, body in BODIES.items():
            router.json(path, body | {"data_parallel_rank": 1})
            router.json(path, body | {"data_parallel_rank": 1, "padding": "x" * 99_000})
        assert [server.metric("requests_total", replica=replica) for replica in "01"] == [0, 8]
        for length in range(64, 400, 64):
            usage = router.json("/v1/completions", {"prompt": [7] * length, "max_tokens": 1})["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == length - 64
