"""Request fields that several routes share."""

import hashlib
from typing import Annotated, Any, Literal

import orjson
from msgspec import UNSET, Meta, Struct, UnsetType

from atomlike.errors import RequestError
from atomlike.frontend.input_processor import InputProcessor
from atomlike.frontend.truncation import Truncation
from atomlike.protocol.sampling import MAX_LOGPROBS
from atomlike.text.grammar import Constraint, only_constraint

Schema = dict[str, Any]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# A flag that is true unless the client says otherwise, and that means more if the client does say true.
TrueByDefault = Annotated[bool, Meta(extra_json_schema={"default": True})]


class SamplingFields(Struct, kw_only=True):
    """The sampling fields. `SamplingParams` checks their ranges and supplies their defaults."""

    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    include_stop_str_in_output: bool | None = None
    no_stop_trim: bool | None = None  # This is SGLang's name for the field above.
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    priority: int | None = None

    def sampling(self) -> dict[str, Any]:
        """Return the fields that are set, as keywords for `SamplingParams`."""
        values = ((name, getattr(self, name)) for name in SamplingFields.__struct_fields__)
        given = {name: value for name, value in values if value is not None}
        if given.pop("no_stop_trim", False):
            given["include_stop_str_in_output"] = True
        return given


class BaseRequest(SamplingFields, kw_only=True):
    """The fields that every generating route takes. Most of those defined here are for routers."""

    model: str = ""
    stream: bool = False
    request_id: Annotated[str, Meta(pattern="^[ -~]*$", max_length=256)] = ""
    rid: str | list[str] = ""  # This is SGLang's `request_id`. A reply has one id, so a list's first is used.
    return_token_ids: bool = False
    # Left out, it follows `return_token_ids`. A router that needs only the output's ids turns it off.
    return_prompt_token_ids: TrueByDefault | UnsetType = UNSET
    prompt_token_ids: list[int] | None = None
    resume_token_ids: list[list[int]] | None = None
    kv_transfer_params: dict[str, Any] = {}
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    data_parallel_rank: int | None = None
    # These are SGLang's names for the two fields above.
    extra_key: str | list[str | None] = ""
    routed_dp_rank: int | None = None

    def __post_init__(self) -> None:
        if self.extra_key:
            self.cache_salt += hashlib.sha256(orjson.dumps(self.extra_key)).hexdigest()
        if self.data_parallel_rank is None:
            self.data_parallel_rank = self.routed_dp_rank

    def wants_prompt_ids(self) -> bool:
        wanted = self.return_prompt_token_ids
        return self.return_token_ids if wanted is UNSET else wanted

    def prompt_truncation(self, inputs: InputProcessor) -> Truncation | None:
        return inputs.truncation(self.truncate_prompt_tokens, self.truncation_side)

    def reply_id(self) -> str:
        """Return the id that the client asked the reply to have, or "" if it should be random."""
        rid = self.rid if isinstance(self.rid, str) else "".join(self.rid[:1])
        return self.request_id or rid[:256]


class StreamOptions(Struct):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Struct):
    schema: Schema | bool = True


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Struct):
    json: Schema | str | None = None
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class OpenAIRequest(BaseRequest, kw_only=True):
    max_completion_tokens: int | None = None
    best_of: int = 1
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    # These are SGLang's spellings.
    json_schema: Schema | str | None = None
    ebnf: str | None = None
    # These are vLLM's spellings of the same constraints.
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    def sampling(self) -> dict[str, Any]:
        if self.best_of > max(self.n or 1, 1):
            raise RequestError(
                "best_of", "above n is not supported; ask for n choices with logprobs, and pick"
            )
        limit = {} if self.max_completion_tokens is None else {"max_tokens": self.max_completion_tokens}
        return super().sampling() | limit

    def field_names(self) -> dict[str, str]:
        return {} if self.max_completion_tokens is None else {"max_tokens": "max_completion_tokens"}

    def constraint(self) -> Constraint | None:
        structured = self.structured_outputs or StructuredOutputs()
        return only_constraint(
            [
                Constraint("json_schema", self._response_schema(), "response_format"),
                Constraint("json_schema", self.json_schema, "json_schema"),
                Constraint("regex", self.regex, "regex"),
                Constraint("choice", self.choice, "choice"),
                Constraint("json_schema", structured.json, "structured_outputs.json"),
                Constraint(
                    "json_schema",
                    {"type": "object"} if structured.json_object else None,
                    "structured_outputs.json_object",
                ),
                Constraint("regex", structured.regex, "structured_outputs.regex"),
                Constraint("choice", structured.choice, "structured_outputs.choice"),
                Constraint("json_schema", self.guided_json, "guided_json"),
                Constraint("regex", self.guided_regex, "guided_regex"),
                Constraint("choice", self.guided_choice, "guided_choice"),
                Constraint("grammar", self.grammar, "grammar"),
                Constraint("grammar", self.ebnf, "ebnf"),
                Constraint("grammar", structured.grammar, "structured_outputs.grammar"),
                Constraint("grammar", self.guided_grammar, "guided_grammar"),
            ]
        )

    def _response_schema(self) -> Schema | bool | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return {"type": "object"}
        if wanted.json_schema is None:
            raise RequestError("response_format.json_schema", "is required")
        return wanted.json_schema.schema


class ChoicesRequest(OpenAIRequest, kw_only=True):
    """The fields that only completions and chat completions have a place for in their replies."""

    prompt_logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None = None
    return_tokens_as_token_ids: bool = False
