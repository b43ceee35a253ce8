"""The real step loop over the simulated worker, stepped by hand."""

import itertools
import select
import time
from collections import Counter

import msgspec

from atomlike.config import make_config
from atomlike.engine.core import EngineCore
from atomlike.engine.loop import EngineLoop
from atomlike.frontend.input_processor import InputProcessor
from atomlike.frontend.tokenizer_bundle import TokenizerBundle
from atomlike.protocol import metrics
from atomlike.protocol.engine_messages import (
    AbortRequest,
    AddRequest,
    EngineCoreOutputs,
    EngineMessage,
)
from atomlike.protocol.metrics import SharedStats
from atomlike.protocol.sampling import SamplingParams
from tests.engine.simulation import SimulatedWorker, expected, worker_info


class Answer:
    def __init__(self, id, prompt, request):
        self.id, self.prompt, self.request, self.params = id, list(prompt), request, request.params
        self.deltas = [[] for _ in range(self.params.n)]
        self.aborted = set()
        self.reply = None

    def tokens(self, index=0):
        return [token for delta in self.deltas[index] for token in delta.token_ids]

    def reason(self, index=0):
        return self.deltas[index][-1].finish_reason if self.deltas[index] else None

    @property
    def done(self):
        return all(self.reason(index) or index in self.aborted for index in range(self.params.n))

    @property
    def cached(self):
        return self.deltas[0][0].cached_tokens

    @property
    def ticket(self):
        return next((d.kv_transfer_params for ds in self.deltas for d in ds if d.kv_transfer_params), None)


def audit_pages(pools):
    """Every block of a pool's pages is in exactly one place, and no two pools have the same page."""
    shared_pages = []
    for pool in pools:
        size = pool.blocks_per_page
        used = [block for block, ref_count in enumerate(pool.ref_count) if ref_count]
        empty = [page * size + offset for page in pool.empty_pages for offset in range(size)]
        empty += [block for gaps in getattr(pool, "_gaps", {}).values() for block in gaps]
        blocks = sorted([*used, *empty, *pool._evictable])
        pages = sorted({block // size for block in blocks})
        assert blocks == [page * size + offset for page in pages for offset in range(size)]
        live = {block // size for block in used}
        assert (pool.num_used, pool.num_live_pages, pool.num_pages) == (len(used), len(live), len(pages))
        assert set(pool._idle_pages) == {block // size for block in pool._evictable} - live
        assert set(pool._unlikely) <= set(pool._hash_by_block)
        assert 0 <= pool.num_empty <= pool.num_free and max(blocks, default=0) < pool.group.addressable_blocks
        shared_pages += pages if pool.group.shared_pages else []
    assert len(shared_pages) == len(set(shared_pages))


class Rig:
    descriptors = ()

    def __init__(self, groups, caching=True, proposer=None, connector=None, **settings):
        early_t0, fresh_wait_s = settings.pop("early_t0", False), settings.pop("fresh_wait_s", 0)
        grammars, multi_step_s = settings.pop("grammars", None), settings.pop("multi_step_s", 0)
        speculation, store = settings.pop("speculation", {}), settings.pop("store", None)
        observer = settings.pop("observer", None)
        self.info = worker_info(groups, multi_step=multi_step_s > 0, **settings)
        self.worker = SimulatedWorker(self.info)
        self.worker.has_input = self.has_input
        config = make_config(
            model="toy",
            **speculation,
            enable_prefix_caching=caching,
            block_size=groups[0].block_tokens,
            kv_transfer_config={"kv_role": connector.role} if connector else None,
            kv_offload_config=store and store.config,
        )
        self.worker.lookahead = config.num_speculative_tokens
        self.core = EngineCore(
            config, self.info, SharedStats(), self.send, connector, proposer, early_t0, observer, store
        )
        self.start_loop(grammars, fresh_wait_s, multi_step_s)
        for peer in filter(None, (connector, store)):
            peer.worker = self.worker

    def start_loop(self, *settings):
        self.loop = EngineLoop(self.core, self.worker, self, *settings)
        self.answers = {}
        self._commands = []
        self._ids = itertools.count()

    def receive(self):
        commands, self._commands = self._commands, []
        return commands

    def has_input(self):
        return bool(self._commands)

    def send(self, message):
        message = msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=EngineMessage)
        if not isinstance(message, EngineCoreOutputs):
            self.answers[message.id].reply = message
            return
        for id, delta in message.by_request():
            assert self.answers[id].reason(delta.index) is None, "a delta came after the last"
            self.answers[id].deltas[delta.index].append(delta)

    def wait(self, timeout_s, *descriptors):
        select.select(descriptors, [], [], timeout_s)

    def wake(self):
        pass

    def add(self, prompt, salt="", grammar=None, resume=None, transfer=None, **params):
        params = SamplingParams(**{"max_tokens": 8, "seed": 1, "logprobs": 1, "ignore_eos": True, **params})
        inputs = InputProcessor(TokenizerBundle(None, None, None, None, None), self.info)
        [processed] = inputs.make_requests(
            [inputs.pack(prompt, "prompt")],
            params,
            cache_salt=salt,
            resume=resume,
            kv_transfer_params=transfer,
        )
        request = msgspec.structs.replace(processed.request, grammar=grammar)
        answer = Answer(next(self._ids), prompt, request)
        self.answers[answer.id] = answer
        self._commands.append(AddRequest(answer.id, request, time.monotonic()))
        return answer

    def abort(self, answer, index=None):
        answer.aborted.update(range(answer.params.n) if index is None else [index])
        self._commands.append(AbortRequest(answer.id, index))

    def step(self):
        busy = self.loop.step()
        self.audit()
        return busy

    def run_until_idle(self):
        """Step until there is nothing to do."""
        for _ in range(20_000):
            for compiled in self.loop._inputs.compiling.values():
                if not compiled.cancelled():
                    compiled.exception()
            if not self.step() and not self.loop._inputs.compiling:
                return
        raise AssertionError("the engine is going round in circles")

    def run(self, prompt, **params):
        answer = self.add(prompt, **params)
        self.run_until_idle()
        if answer.request.grammar is None:
            self.check(answer)
        return answer

    def metric(self, slot):
        return self.core.stats.values[slot]

    def observations(self, slot):
        return sum(self.core.stats.values[slot : slot + metrics.HISTOGRAM_SLOTS - 1])

    def check(self, answer):
        """The answer is whole, and is what plain decoding gives."""
        assert answer.done
        params = answer.params
        for index, deltas in enumerate(answer.deltas):
            tokens, scores, reason, scored = expected(self.info.groups, answer.prompt, params, index)
            skip = len(answer.request.resume[index]) if answer.request.resume else 0
            end = skip + len(answer.tokens(index)) if index in answer.aborted else None
            assert answer.tokens(index) == tokens[skip:end]
            got = [score for delta in deltas for score in delta.logprobs or ()]
            assert got == ([] if params.logprobs is None else scores[skip:end])
            assert index in answer.aborted or answer.reason(index) == reason
            if deltas and reason != "error" and (not skip or deltas[0].token_ids):
                sent = [
                    d.prompt_logprobs for ds in answer.deltas for d in ds if d.prompt_logprobs is not None
                ]
                assert sent == ([] if params.prompt_logprobs is None else [scored])

    def audit(self):
        """Every reference to a block has exactly one holder, and every block is in exactly one place."""
        scheduler, held = self.core.scheduler, Counter()
        holders = {*scheduler.running, *scheduler.ready, *scheduler.waiting_for_remote_kvs}
        holders.update(sequence for step in self.loop._in_flight for sequence in step.sequences)
        for sequence in holders:
            for table in sequence.blocks.tables:
                held.update((table.pool, b) for b in [*table.blocks[table.first :], table._copy_source])
            if states := sequence.blocks.states:
                held.update((states.pool, b) for b in [states.block, *states.blocks_in_flight()])
        pinned = [scheduler.kv_cache.pinned, *([scheduler.tiers._pinned] if scheduler.tiers else [])]
        for by_group in [blocks for each in pinned for blocks in each._blocks.values()]:
            for pool, blocks in zip(scheduler.kv_cache.pools, by_group, strict=True):
                held.update((pool, block) for block in blocks)
        for pool in scheduler.kv_cache.pools:
            assert pool.ref_count == [held[pool, block] for block in range(len(pool.ref_count))]
            assert {block: key for key, block in pool._block_by_hash.items()} == pool._hash_by_block
        audit_pages(scheduler.kv_cache.pools)
        indices = [sequence.req_pool_idx for sequence in holders if sequence.req_pool_idx >= 0]
        assert sorted(indices + scheduler._free_indices) == list(range(scheduler._max_num_seqs))

    def assert_empty(self):
        assert not self.core.seq_groups and not self.core.transfers.loading
        assert self.core.scheduler.kv_cache.num_used_blocks == 0
        for gauge in ("RUNNING", "WAITING", "WAITING_FOR_REMOTE_KVS", "BLOCKS_USED", "QUARANTINED", "HOLDS"):
            assert self.metric(getattr(metrics, gauge)) == 0, gauge
