"""Simpler forms of a request's tools, for a chat template that fails on them as they came."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Tools = Sequence[Mapping[str, Any]]


def simpler_tools(tools: Tools) -> Iterator[Tools]:
    """Each form says all that the tools do, and asks less of a template than the one before."""
    for simplify in (_completed, _with_text_defaults, _with_schema_as_text):
        yield [{**tool, "function": simplify(tool["function"])} for tool in tools]


def _completed(function: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the keys that are optional in OpenAI's format."""
    parameters = {"type": "object", **(function.get("parameters") or {})}
    parameters["properties"] = parameters.get("properties") or {}
    return {**function, "description": function.get("description") or "", "parameters": parameters}


def _with_text_defaults(function: Mapping[str, Any]) -> dict[str, Any]:
    """A template may assume that the default of a choice is a string."""

    def converted(schema: Any) -> Any:
        is_choice = isinstance(schema, Mapping) and ("enum" in schema or "oneOf" in schema)
        if is_choice and not isinstance(schema.get("default", ""), str):
            return {**schema, "default": json.dumps(schema["default"], ensure_ascii=False)}
        return schema

    completed = _completed(function)
    if isinstance(properties := completed["parameters"]["properties"], Mapping):
        completed["parameters"]["properties"] = {name: converted(one) for name, one in properties.items()}
    return completed


def _with_schema_as_text(function: Mapping[str, Any]) -> dict[str, Any]:
    schema = json.dumps(function.get("parameters") or {}, ensure_ascii=False)
    description = f"{function.get('description') or ''} Its arguments follow this JSON schema: {schema}"
    return _completed({"name": function["name"], "description": description.lstrip()})
