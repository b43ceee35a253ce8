"""What start-up must know of a decoder's MLA prefill, since no decode step shows it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from atomlike.layers.context import Caches
from atomlike.layers.indexed_attention import IndexedAttention
from atomlike.layers.latent_attention import PAGED, LatentAttention
from atomlike.models.decoder import Decoder
from atomlike.ops.batch import ForwardBatch
from atomlike.ops.calls import AttendExpanded, Call, RopeWrite
from atomlike.ops.expansion import LEAST_ROWS, scratch_bytes
from atomlike.ops.ops import Ops
from atomlike.ops.probes import make_attention_metadata
from atomlike.ops.record import record
from atomlike.protocol.cache_spec import ITEM_BYTES

# Under DCP, a sequence's whole latent cache is gathered. RCCL's result is held beside its reordered copy, and
# the rank's own share and the rounding to whole blocks are less than a third copy.
_GATHERED_COPIES = 3


def _latent_mixers(decoder: Decoder) -> list[LatentAttention]:
    """The mixers that may take the expanded form, which sparse attention never does."""
    latent = [layer.mixer for layer in decoder.layers if isinstance(layer.mixer, LatentAttention)]
    return [mixer for mixer in latent if not isinstance(mixer, IndexedAttention)]


def expansion_calls(decoder: Decoder, ops: Ops, caches: Caches) -> list[Call]:
    """Examples of the calls that only the expanded form makes, so that their kernels can be checked."""
    if not (mixers := _latent_mixers(decoder)) or not ops.has_kernel(AttendExpanded):
        return []
    block_size = caches[mixers[0].layer, "latent"].shape[1]
    metadata, _ = make_attention_metadata(((0, LEAST_ROWS),), block_size, ops.device)
    batch = ForwardBatch(metadata.seq_lens, metadata.seq_lens, {PAGED: metadata}, None)
    x = ops.empty(LEAST_ROWS, decoder.spec.hidden_size)

    def attend(recorder: Ops) -> Sequence[Tensor]:
        ctx = decoder.context(recorder, batch, caches)
        for mixer in mixers:
            mixer(ctx, x)
        return ()

    return [call for call in record(ops, attend).calls if isinstance(call, AttendExpanded | RopeWrite)]


@contextmanager
def absorbed_only(ops: Ops) -> Iterator[None]:
    """Any step's sequences may all be too short to expand, and those take the most memory for each row."""
    backends = ops.choices.pop(AttendExpanded)
    try:
        yield
    finally:
        ops.choices[AttendExpanded] = backends


def expansion_bytes(
    decoder: Decoder, num_tokens: int, max_model_len: int, itemsize: int, kv_dtype: str
) -> int:
    """The most scratch memory that the expanded form takes in a step of `num_tokens`."""

    def needed(mixer: LatentAttention) -> int:
        dims = mixer.w_uk.k + mixer.qk_rope_head_dim, mixer.w_uv.n
        context = max_model_len * mixer.cache_dim * ITEM_BYTES[kv_dtype]
        gathered = _GATHERED_COPIES * context if mixer.dcp_group else 0
        return scratch_bytes(num_tokens, mixer.heads.count, *dims, itemsize) + gathered

    return max(map(needed, _latent_mixers(decoder)), default=0)
