"""A request with a lower `priority` is admitted sooner and preempted later."""

import pytest

from atomlike.engine.sequence import SequenceStatus
from tests.engine.rig import Rig
from tests.engine.simulation import groups
from tests.engine.test_transfers import pair, park


def finishing_order(rig, answers):
    order = []
    while len(order) < len(answers):
        assert rig.step()
        order += [i for i, answer in enumerate(answers) if answer.done and i not in order]
    for answer in answers:
        rig.check(answer)
    return order


@pytest.mark.parametrize("depth", [1, 2])
def test_requests_are_admitted_by_priority_and_then_by_arrival(depth):
    rig = Rig(groups("p", blocks=40), max_num_seqs=1, depth=depth)
    answers = [rig.add([3, 4 + i], priority=priority) for i, priority in enumerate([0, 7, -3, 0, -3])]
    assert finishing_order(rig, answers) == [2, 4, 0, 3, 1]


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(("priority", "victim"), [(0, 1), (-1, 0)])
def test_the_least_urgent_is_preempted_even_if_it_is_older(depth, priority, victim):
    """Each request needs 8 of the 10 blocks by its end."""
    rig = Rig(groups("p", blocks=10), depth=depth)
    answers = [rig.add([3, 4], max_tokens=30)]
    rig.step()
    answers.append(rig.add([5, 6], max_tokens=30, priority=priority))
    while not rig.core.scheduler.num_preemptions:
        assert rig.step()
    assert [sequence.seq_group.id for sequence in rig.core.scheduler.waiting] == [answers[victim].id]
    assert finishing_order(rig, answers) == [1 - victim, victim]


def test_an_urgent_request_passes_the_choices_that_wait_for_a_place():
    rig = Rig(groups("p", blocks=40), max_num_seqs=1)
    many = rig.add([3, 4, 5], n=6)
    while not many.deltas[0]:
        rig.step()
    urgent = rig.add([6, 7], priority=-1)
    while not urgent.done:
        assert rig.step()
    assert not any(many.deltas[1:])
    assert finishing_order(rig, [urgent, many]) == [0, 1]


def test_a_decode_server_loads_the_urgent_prompt_first(network):
    prefill = pair(network)[0]
    decode = Rig(groups("p", blocks=40), connector=network.consumer, max_num_seqs=1)
    first, patient = park(prefill, decode, [3, 4]), park(prefill, decode, [5, 6])
    urgent = park(prefill, decode, [7, 8], priority=-1)
    network.land(first.id)
    decode.run_until_idle()
    statuses = [decode.core.seq_groups[answer.id].parent.status for answer in (patient, urgent)]
    assert statuses == [SequenceStatus.WAITING, SequenceStatus.WAITING_FOR_REMOTE_KVS]
