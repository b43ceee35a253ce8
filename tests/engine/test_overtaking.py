"""When a request may go ahead of one that came before it."""

import pytest

from tests.engine.rig import Rig
from tests.engine.simulation import groups
from tests.engine.test_transfers import PROMPT, pair, park, prefill_leg

OTHER_PROMPT = PROMPT[::-1]


def small_pair(network, **decode):
    """PROMPT takes 8 of decode's 12 blocks."""
    return pair(network)[0], Rig(groups("p", blocks=12), connector=network.consumer, **decode)


@pytest.mark.parametrize("quarantined", [False, True])
@pytest.mark.parametrize("long_is_loaded", [False, True])
def test_short_prompts_pass_one_that_a_stalled_load_leaves_no_room_for(network, quarantined, long_is_loaded):
    prefill, decode = small_pair(network)
    stalled = park(prefill, decode)
    if quarantined:
        decode.abort(stalled)
        network.fail(stalled.id, silently=True)
    long = park(prefill, decode, OTHER_PROMPT) if long_is_loaded else decode.add(OTHER_PROMPT)
    local, loaded = decode.add([3, 4], max_tokens=2), park(prefill, decode, [5, 6], max_tokens=2)
    network.land(loaded.id)
    while not (local.done and loaded.done):
        assert decode.step()
    blocked = [sequence.seq_group.id for sequence in decode.core.scheduler.blocked_by_quarantine()]
    assert blocked == [long.id] * quarantined and not long.deltas[0]
    for _ in range(4):
        network.land_all()
        decode.run_until_idle()
    for answer in (stalled, long, local, loaded):
        decode.check(answer)


def test_short_prompts_wait_behind_one_that_running_requests_leave_no_room_for():
    rig = Rig(groups("p", blocks=12), budget=64)
    rig.add(PROMPT)
    long, short = rig.add(OTHER_PROMPT), rig.add([3, 4])
    while not long.deltas[0]:
        assert not short.deltas[0]
        rig.step()


def test_a_stream_of_short_loads_does_not_starve_a_long_prompt(network):
    prefill, decode = small_pair(network, caching=False)
    previous = park(prefill, decode, PROMPT[:18], max_tokens=1)
    long = decode.add(OTHER_PROMPT, max_tokens=1)
    for _ in range(4):  # Each load starts before the last one lands, and leaves the long prompt no room.
        following = park(prefill, decode, PROMPT[:18], max_tokens=1)
        network.land(previous.id)
        decode.run_until_idle()
        previous = following
    assert long.done


@pytest.mark.parametrize(
    ("blocks", "max_num_seqs", "starts"), [(64, 8, True), (20, 8, False), (64, 2, False)]
)
def test_a_load_passes_a_prompt_that_waits_for_tokens_and_leaves_it_room(
    network, blocks, max_num_seqs, starts
):
    prefill = pair(network)[0]
    decode = Rig(groups("p", blocks), connector=network.consumer, budget=8, max_num_seqs=max_num_seqs)
    leg = prefill_leg(prefill, PROMPT[1:])
    prefill.run_until_idle()
    decode.add(PROMPT)
    decode.step()
    decode.add(OTHER_PROMPT)
    loaded = decode.add(leg.prompt, transfer=leg.ticket)
    decode.step()
    assert (loaded.id in network.loads) == starts
