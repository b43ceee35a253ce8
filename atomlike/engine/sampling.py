"""Turns a request's SamplingParams into what the workers' sampler reads.

A new sampler option passes through here: into `SamplingMetadata` if it is fixed for the whole request, or
into `SamplingExtras` if it changes from step to step.
"""

from array import array

from atomlike.engine.sequence import Sequence
from atomlike.protocol.plan import SamplingExtras, SamplingMetadata
from atomlike.protocol.sampling import GREEDY_BELOW
from atomlike.protocol.token_ids import ID_BYTES
from atomlike.protocol.token_masks import unpack_bitmask


def sampling_metadata(sequence: Sequence) -> SamplingMetadata:
    seq_group = sequence.seq_group
    params, prompt_len = seq_group.params, seq_group.prompt_len
    if not sequence.samples:
        return SamplingMetadata(req_pool_idx=sequence.req_pool_idx, prompt_len=prompt_len)
    return SamplingMetadata(
        req_pool_idx=sequence.req_pool_idx,
        prompt_len=prompt_len,
        temperature=params.temperature if params.temperature >= GREEDY_BELOW else 0.0,
        top_k=max(params.top_k, 0),
        top_p=params.top_p,
        min_p=params.min_p,
        repetition_penalty=params.repetition_penalty,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        logit_bias=seq_group.logit_bias,
        token_masks=seq_group.request.token_masks,
        seed=seq_group.seed,
        choice=sequence.index,
        stop_ids=seq_group.packed_stop_ids,
        # A grammar's own masks enforce min_tokens, because they must allow a stop once nothing else is left.
        stops_allowed_from=0 if sequence.matcher else prompt_len + params.min_tokens,
        logprobs=params.logprobs,
    )


def sampling_extras(
    sequence: Sequence, start: int, end: int, num_samples: int, draft_token_ids: list[int]
) -> SamplingExtras | None:
    """What a step over positions `start` to `end` needs beyond its tokens. Most steps need nothing."""
    seq_group, matcher = sequence.seq_group, sequence.matcher
    if seq_group.pooler:
        return SamplingExtras(num_pooled_rows=seq_group.pooler.num_rows(start, end))
    prompt_logprob_ids = b""
    if seq_group.needs_prompt_logprobs:
        prompt_logprob_ids = seq_group.request.prompt[(start + 1) * ID_BYTES : (end + 1) * ID_BYTES]
    if not (
        prompt_logprob_ids or (num_samples and (sequence.depends_on_output or seq_group.do_remote_decode))
    ):
        return None
    return SamplingExtras(
        token_history=token_history(sequence, draft_token_ids) if num_samples else None,
        grammar_bitmasks=matcher.bitmasks(draft_token_ids) if num_samples and matcher else None,
        prompt_logprob_ids=prompt_logprob_ids or None,
        num_prompt_logprobs=seq_group.params.prompt_logprobs or 0,
        first_token_pair=bool(num_samples) and seq_group.do_remote_decode,
    )


def token_history(sequence: Sequence, draft_token_ids: list[int]) -> bytes | None:
    """The known tokens and then the drafts, if the request needs them."""
    if not sequence.seq_group.needs_token_history:
        return None
    return sequence.tokens.packed(0, sequence.num_tokens) + array("i", draft_token_ids).tobytes()


def masks_leave_no_token(sequence: Sequence, vocab_size: int) -> bool:
    """Whether the request's token masks, with its grammar or min_tokens, rule out every next token."""
    seq_group, matcher, output = sequence.seq_group, sequence.matcher, sequence.tokens.output
    if (masks := seq_group.request.token_masks) is None:
        return False
    stops = seq_group.stop_ids if not matcher and len(output) < seq_group.params.min_tokens else ()
    allowed = masks.allowed_after(output.tobytes(), vocab_size, stops)
    if matcher:
        allowed &= unpack_bitmask(matcher.bitmasks([])[0], vocab_size)
    return not allowed.any()
