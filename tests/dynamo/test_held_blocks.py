"""What Dynamo's router is told about the blocks in the pool and in the tiers."""

import pytest

from atomlike.dynamo.held_blocks import HeldBlocks, RecentSalts
from atomlike.engine.kv_events.recorder import salt_digest
from atomlike.protocol.kv_events import AllBlocksCleared, BlockRemoved, BlockStored


class Router:
    """Stands for Dynamo's publisher. It keeps each block's parent, tokens and salt."""

    def __init__(self):
        self.blocks = {}
        self.salts = RecentSalts()
        self.apply = HeldBlocks(self, 0, self.salts).apply

    def publish_stored(self, token_ids, sizes, hashes, parent, cache_salt):
        assert sizes == [2] * len(hashes) and len(token_ids) == 2 * len(hashes)
        for i, block in enumerate(hashes):
            assert block not in self.blocks and (parent is None or parent in self.blocks)
            self.blocks[block], parent = (parent, token_ids[2 * i : 2 * i + 2], cache_salt), block

    def publish_removed(self, hashes):
        for block in hashes:
            del self.blocks[block]


@pytest.fixture
def router():
    return Router()


def stored(hashes, medium="GPU", parent=None, salt=None, group=0):
    token_ids = [block % 100 for block in hashes for _ in range(2)] if medium == "GPU" else []
    keys = salt and [[salt_digest(salt)]]
    return BlockStored(hashes, parent, token_ids, 2, None, medium, None, keys, group)


def test_a_block_is_withdrawn_when_it_has_left_its_last_place(router):
    for event in (
        stored([1, 2, 3]),
        stored([1, 2], "CPU"),
        stored([1, 2, 3], "SHARED"),
        BlockRemoved([3, 2, 1], "GPU"),
    ):
        router.apply(event)
    assert router.blocks == {1: (None, [1, 1], None), 2: (1, [2, 2], None)}
    router.apply(stored([1], "DISK"))
    router.apply(BlockRemoved([1, 2], "CPU"))
    assert router.blocks.keys() == {1}
    router.apply(stored([1, 2]))  # The first is loaded from the disk, and the second is computed.
    assert router.blocks == {1: (None, [1, 1], None), 2: (1, [2, 2], None)}
    router.apply(AllBlocksCleared())
    assert router.blocks == {}


def test_blocks_on_disk_from_an_earlier_run_stay_known_after_their_first_use(router):
    router.apply(stored([1, 2], "DISK"))
    assert router.blocks == {}
    router.apply(stored([1, 2]))
    router.apply(BlockRemoved([1, 2], "GPU"))
    assert router.blocks.keys() == {1, 2}


def test_a_block_that_outlived_its_parent_is_sent_again_with_it(router):
    for event in (stored([1, 2]), stored([2], "CPU"), BlockRemoved([1, 2], "GPU")):
        router.apply(event)
    router.blocks[2] = "unreachable"
    router.apply(stored([1, 2]))
    assert router.blocks[2] == (1, [2, 2], None)


def test_later_blocks_inherit_the_salt_and_an_unknown_salt_is_not_guessed(router):
    router.salts.add("tenant")
    for event in (
        stored([1], salt="tenant"),
        stored([2], parent=1),
        stored([3], salt="x"),
        stored([4], parent=3),
    ):
        router.apply(event)
    assert router.blocks == {1: (None, [1, 1], "tenant"), 2: (1, [2, 2], "tenant")}


def test_hashes_become_signed_and_other_cache_groups_are_left_out(router):
    for event in (stored([2**64 - 1, 2**63 - 1]), stored([5], group=1), BlockRemoved([2**64 - 1], "GPU", 1)):
        router.apply(event)
    assert list(router.blocks) == [-1, 2**63 - 1]
