"""The attention metadata of groups with blocks of different sizes, against a count made token by token."""

from types import SimpleNamespace

import pytest
import torch

from atomlike.protocol.cache_spec import CacheGroup, CacheKind
from atomlike.protocol.plan import BlockTableUpdate, Plan
from atomlike.worker.input_batch import InputBatch
from tests.models.harness import BLOCK, make_metadata

KINDS = [CacheKind("paged", tokens_per_entry=ratio) for ratio in (1, 4, 128)] + [CacheKind("windowed", 8)]
LENGTH = 1100
STEPS = [([0, 250], [9, 20]), ([255], [1]), ([256], [1]), ([2], [1]), ([510, 1020], [4, 6])]  # starts, rows


@pytest.mark.parametrize("dcp", [None, SimpleNamespace(rank=0, size=2), SimpleNamespace(rank=1, size=2)])
@pytest.mark.parametrize("to_device", [None, torch.tensor])
@pytest.mark.parametrize("rejected", [0, 3])
def test_each_group_has_its_own_lengths_and_slots(dcp, to_device, rejected):
    sizes = [kind.block_tokens(BLOCK, dcp.size if dcp else 1) for kind in KINDS]
    groups = [
        CacheGroup(kind=k, blocks=2000, block_tokens=size) for k, size in zip(KINDS, sizes, strict=True)
    ]
    limits = {"max_num_seqs": 2, "max_num_tokens": 32, "max_model_len": LENGTH}
    inputs = InputBatch(groups, **limits, dcp_group=dcp, device=torch.device("cpu"), to_device=to_device)

    def first_block(group, seq):
        return 400 * group + 200 * seq

    tables = [
        BlockTableUpdate(
            index, seq, 0, [first_block(index, seq) + b for b in range(group.blocks_for(LENGTH))]
        )
        for index, group in enumerate(groups)
        for seq in range(2)
    ]
    for starts, counts in STEPS:
        plan = Plan(
            req_pool_indices=list(range(len(starts))),
            start_positions=[start + rejected for start in starts],
            query_lens=counts,
            num_samples=counts,
            token_ids=bytes(4 * sum(counts)),
            block_table_updates=tables,
        )
        inputs.write_tables(plan)
        inputs.fill(plan)
        if rejected:
            inputs.rewind(plan, torch.full((len(starts),), rejected, dtype=torch.int32))
        for index, kind in enumerate(KINDS):
            seq_lens, slots, found = [], [], inputs.batch(plan, None).attention[kind]
            for seq, (start, count) in enumerate(zip(starts, counts, strict=True)):
                alone = make_metadata(kind, [], start, start + count, dcp)
                offset = first_block(index, seq) * kind.block_entries(BLOCK)
                seq_lens += alone.seq_lens.tolist()
                slots += [slot + offset * (slot >= 0) for slot in alone.slot_mapping.tolist()]
            assert (found.seq_lens.tolist(), found.slot_mapping.tolist()) == (seq_lens, slots)
            assert max(seq_lens) <= found.max_seq_len <= inputs.padded_batch(1, 1).attention[kind].max_seq_len
