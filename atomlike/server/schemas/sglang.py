"""The replies of /generate."""

from msgspec import UNSET, Struct, UnsetType

from atomlike.server.schemas.common import RouterFields

# The logprob, the token's id, and its text if `return_text_in_logprobs` is set.
LogprobEntry = tuple[float | None, int, str | None]


class FinishedByLength(Struct, tag="length"):
    length: int


class FinishedByStop(Struct, tag="stop"):
    """`matched` is the stop string, or else the id of the last token."""

    matched: str | int | None


class FinishedByAbort(Struct, tag="abort"):
    """Sleep or a weight update has cut the answer short."""


class MetaInfo(Struct, kw_only=True):
    id: str
    finish_reason: FinishedByLength | FinishedByStop | FinishedByAbort | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    e2e_latency: float | UnsetType = UNSET
    input_token_logprobs: list[LogprobEntry] | UnsetType = UNSET
    input_top_logprobs: list[list[LogprobEntry] | None] | UnsetType = UNSET
    output_token_logprobs: list[LogprobEntry] | UnsetType = UNSET
    output_top_logprobs: list[list[LogprobEntry]] | UnsetType = UNSET


class GenerateResponse(RouterFields, kw_only=True):
    """One choice, or in a stream all of it so far. A server with no tokenizer leaves out `text`."""

    text: str | UnsetType = UNSET
    output_ids: list[int]
    index: int
    meta_info: MetaInfo
