import random

from atomlike.frontend import routing
from atomlike.server.router.policy import RoutingStats, choose, prefix_hashes


def chosen_indices(name, workers, prompts):
    return [workers.index(choose(name, workers, list(prefix_hashes(prompt)))) for prompt in prompts]


def test_round_robin_takes_turns_whatever_the_load():
    assert chosen_indices(
        "round_robin", [RoutingStats(load=9), RoutingStats(), RoutingStats()], [b""] * 7
    ) == [
        0,
        1,
        2,
        0,
        1,
        2,
        0,
    ]


def test_least_loaded_takes_turns_among_the_idlest():
    assert chosen_indices(
        "least_loaded", [RoutingStats(load=2), RoutingStats(load=1), RoutingStats(load=1)], [b""] * 4
    ) == [
        1,
        2,
        1,
        2,
    ]


def test_conversations_stay_with_the_worker_that_has_their_prefix():
    rng, workers = random.Random(0), [RoutingStats() for _ in range(3)]
    conversations = [rng.randbytes(300) for _ in range(6)]
    first_choices = chosen_indices("prefix_affinity", workers, conversations)
    assert first_choices == [0, 1, 2, 0, 1, 2]
    for _ in range(40):
        which = rng.randrange(6)
        conversations[which] += rng.randbytes(rng.randrange(5000))
        assert chosen_indices("prefix_affinity", workers, [conversations[which]]) == [first_choices[which]]


def test_affinity_gives_way_to_load_and_then_follows_the_longer_match():
    workers, shared = [RoutingStats(), RoutingStats()], bytes(1000)
    assert chosen_indices("prefix_affinity", workers, [shared + b"a" * 500]) == [0]
    workers[0].load = routing.AFFINITY_SLACK + 1
    assert chosen_indices("prefix_affinity", workers, [shared + b"b" * 500]) == [1]
    workers[0].load = 0
    assert chosen_indices("prefix_affinity", workers, [shared + b"b" * 900, shared + b"a" * 900]) == [1, 0]


def test_what_affinity_remembers_is_bounded(monkeypatch):
    monkeypatch.setattr(routing, "REMEMBERED_PREFIXES", 50)
    worker, rng = RoutingStats(), random.Random(0)
    chosen_indices("prefix_affinity", [worker], [rng.randbytes(999) for _ in range(20)])
    assert len(worker.prefixes) == 50
    assert len(list(prefix_hashes(bytes(32 << 20)))) < 120
