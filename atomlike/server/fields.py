"""Request fields that several routes share."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from atomlike.errors import RequestError
from atomlike.text.grammar import Constraint, only_constraint

Schema = dict[str, Any]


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

    def sampling(self) -> dict[str, Any]:
        """Return the fields that are set, as keywords for `SamplingParams`."""
        values = ((name, getattr(self, name)) for name in SamplingFields.__struct_fields__)
        return {name: value for name, value in values if value is not None}


class BaseRequest(SamplingFields, kw_only=True):
    """The fields that every generating route takes. Most of those defined here are for routers."""

    model: str = ""
    stream: bool = False
    request_id: Annotated[str, Meta(pattern="^[ -~]*$", max_length=256)] = ""
    return_token_ids: bool = False
    # This only matters with `return_token_ids`. A router that needs only the output's ids turns it off.
    return_prompt_token_ids: bool = True
    prompt_token_ids: list[int] | None = None
    resume_token_ids: list[list[int]] | None = None
    kv_transfer_params: dict[str, Any] = {}
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    data_parallel_rank: int | None = None

    def reply_id(self) -> str:
        """Return the id that the client asked the reply to have, or "" if it should be random."""
        return self.request_id


class StreamOptions(Struct):
    include_usage: bool = False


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

    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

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
