"""How each family of models writes tool calls and reasoning."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from atomlike.errors import ConfigError
from atomlike.text import pythonic
from atomlike.text.calls import (
    CallForm,
    Section,
    SeparatedCall,
    bare_json_calls,
    hermes_calls,
    listed_calls,
    mistral_calls,
    phi_calls,
)
from atomlike.text.nested import NAMESPACE, NestedCall
from atomlike.text.output_scanner import OutputScanner
from atomlike.text.scanner import Read
from atomlike.text.tagged import DSML, DSML_CALL, GLM_CALL, MIMO_CALL, MINIMAX_CALL, QWEN_CALL, glm_call

# A template or a vocabulary that contains this text, or one of these texts, uses the format.
Signature = str | tuple[str, ...]


@dataclass(frozen=True)
class ToolFormat:
    signature: Signature
    openers: tuple[str, ...]  # text that starts a run of calls; none for the formats in frames.py
    read: Callable[[OutputScanner, str], Read[None]] = listed_calls  # parses what follows an opener
    markers: tuple[str, ...] = ()  # other markers, which the parser must see even if they are special tokens
    bare: Callable[[OutputScanner], Read[None]] | None = None  # parses an answer of calls with no opener
    drafts: bool = False  # whether the model tries out calls in its reasoning, and then answers without them
    hides_openers: bool = False  # whether an opener that no call follows is dropped, and is not content
    tools_prompt: str = ""  # what is added to the system prompt if the template shows no tools, with $tools

    @property
    def is_nested(self) -> bool:
        """Whether even the values inside lists and objects have no quotes, so that they need types."""
        return isinstance(self.read, Section) and isinstance(self.read.call, NestedCall)


def _sectioned(signature: str, closers: Mapping[str, str], call: CallForm, *markers: str) -> ToolFormat:
    openers, markers = (*closers, call.begin), (*closers.values(), *markers)
    return ToolFormat(signature, openers, Section(closers, call), markers)


def _separated(opener: str, begin: str, separator: str, end: str, closer: str) -> ToolFormat:
    return _sectioned(opener, {opener: closer}, SeparatedCall(begin, separator, end), separator, end)


_HARMONY = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
_ARG_TAGS = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_DSML_SECTIONS = {f"<{DSML}{name}>": f"</{DSML}{name}>" for name in ("function_calls", "tool_calls")}
_MINIMAX_SECTION = {"<minimax:tool_call>": "</minimax:tool_call>"}
_TOOL_CALL_TAGS = {"<tool_call>": "</tool_call>"}
_NESTED_SECTION = {f"{NAMESPACE}<tool_call>": f"{NAMESPACE}</tool_call>"}
_PYTHONIC_TURN_MARKERS = ("<|header_start|>", "<start_of_turn>", "<|end|>")  # Llama 4's, Gemma's and Phi-3's
_JSON_CALLS_PROMPT = (
    "\n\nYou can call the functions that are listed below. To do so, answer with nothing but one line of "
    'JSON for each call: {"name": the name of the function, "arguments": an object with its arguments}. '
    "The next message will hold the results. If you need no function, answer as usual.\n\n$tools"
)

# Detection tries these in order, because the later signatures also occur in the earlier formats.
TOOL_FORMATS = {
    "gpt_oss": ToolFormat("<|channel|>", (), markers=_HARMONY),
    "kimi_k3": ToolFormat("<|end_of_msg|>", (), markers=("<|open|>", "<|close|>", "<|sep|>")),
    "kimi_k2": _separated(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    ),
    "deepseek_v32": _sectioned(DSML, _DSML_SECTIONS, DSML_CALL, DSML),
    "deepseek_v3": _separated(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    ),
    "minimax_m2": _sectioned("<minimax:tool_call>", _MINIMAX_SECTION, MINIMAX_CALL),
    "minimax_m3": _sectioned(
        NAMESPACE, _NESTED_SECTION, NestedCall(), NAMESPACE, "<tool_call>", "</tool_call>"
    ),
    # MiMo's tags are Qwen's. The example in its template shows that a value has no lines of its own.
    "mimo": _sectioned("<parameter=example_parameter_1>value_1", _TOOL_CALL_TAGS, MIMO_CALL),
    "qwen3_coder": _sectioned("<parameter=", _TOOL_CALL_TAGS, QWEN_CALL),
    "glm45": ToolFormat("<arg_key>", (GLM_CALL.begin,), glm_call, (GLM_CALL.end, *_ARG_TAGS)),
    "phi4_mini_json": ToolFormat(
        ("<|/tool|>", "functools["),
        ("<|tool_call|>", "functools["),
        phi_calls,
        ("<|/tool_call|>",),
        bare=bare_json_calls,
        tools_prompt="<|tool|>$tools<|/tool|>",
    ),
    "granite": ToolFormat(
        "<|tool_call|>", ("<|tool_call|>", "<tool_call>"), hermes_calls, bare=bare_json_calls
    ),
    "hermes": ToolFormat("<tool_call>", ("<tool_call>",), hermes_calls, ("</tool_call>",), drafts=True),
    "mistral": ToolFormat("[TOOL_CALLS]", ("[TOOL_CALLS]",), mistral_calls, ("[ARGS]", "[CALL_ID]")),
    "llama3_json": ToolFormat("<|start_header_id|>", ("<|python_tag|>",), bare=bare_json_calls),
    "pythonic": ToolFormat(
        _PYTHONIC_TURN_MARKERS,
        # Llama 4 puts its calls between the first two, and its template puts them after the second.
        ("<|python_start|>", "<|python_end|>", "<|python_tag|>"),
        pythonic.opened_calls,
        bare=pythonic.bare_calls,
        hides_openers=True,
        tools_prompt=_JSON_CALLS_PROMPT,
    ),
}


@dataclass(frozen=True)
class ReasoningTags:
    begin: str
    end: str
    answer: tuple[str, str] | None = None  # the tags around the answer that follows, if it has any
    lone_end: bool = False  # whether a model that chooses not to reason says so by writing `end` alone


THINK, END_THINK = "<think>", "</think>"
REASONING_TAGS = {
    "think": ReasoningTags(THINK, END_THINK),
    "granite": ReasoningTags(THINK, END_THINK, ("<response>", "</response>")),
    "mistral": ReasoningTags("[THINK]", "[/THINK]"),
    "minimax_m3": ReasoningTags("<mm:think>", "</mm:think>", lone_end=True),
}
REASONING_SIGNATURES = {name: TOOL_FORMATS[name].signature for name in ("gpt_oss", "kimi_k3")} | {
    "granite": "<response></response>",
    "minimax_m3": "</mm:think>",
    "think": END_THINK,
    "mistral": "[/THINK]",
}


def _aliases(**names: str) -> dict[str, str]:
    return {alias: name for name, aliases in names.items() for alias in aliases.split()}


# These are vLLM's, SGLang's and ATOM's names for the same formats, so that their command lines work here.
_TOOL_ALIASES = _aliases(
    hermes="qwen qwen25 qwen3_json granite4",
    qwen3_coder="qwen3_xml step3p5",
    llama3_json="llama llama3",
    pythonic="llama4_pythonic llama4_json",
    minimax_m3="minimax",
    deepseek_v3="deepseek deepseek_v31 deepseekv3 deepseekv31",
    deepseek_v32="deepseek_v4 deepseekv32 deepseekv4 dsml",
    glm45="glm glm47",
    kimi_k2="kimi",
    gpt_oss="openai harmony",
)
_REASONING_ALIASES = _aliases(
    think="deepseek_r1 deepseek_v3 deepseek_v4 glm45 glm47 interns1 kimi_k2 mimo minimax minimax_m2 "
    "minimax_append_think minimax_m2_append_think nemotron_3 nemotron_v3 olmo3 qwen3 "
    "qwen3_thinking step3 step3p5",
    gpt_oss="openai_gptoss openai harmony",
)


def _has(text: str, signature: Signature) -> bool:
    return signature in text if isinstance(signature, str) else any(one in text for one in signature)


def _choose(
    flag: str,
    given: str,
    signatures: Mapping[str, Signature],
    aliases: Mapping[str, str],
    evidence: Iterable[str],
) -> str | None:
    name = given.lower().replace("-", "_")
    name = aliases.get(name, name)
    if name == "auto":
        return next((name for text in evidence for name in signatures if _has(text, signatures[name])), None)
    if name != "none" and name not in signatures:
        raise ConfigError(f"{flag} {given!r} is not one of auto, none, {', '.join(signatures)}")
    return None if name == "none" else name


def choose_tool_format(given: str, template: str = "", added_tokens: str = "") -> str | None:
    """Resolve --tool-call-parser. "auto" tries the template, then the vocabulary, then takes Hermes."""
    signatures = {name: tool_format.signature for name, tool_format in TOOL_FORMATS.items()}
    if given == "qwen" and _has(template, signatures["qwen3_coder"]):
        return "qwen3_coder"  # ATOM means this format by that name, and SGLang means Hermes.
    for marker in _PYTHONIC_TURN_MARKERS:  # A fine-tune keeps these tokens when it takes another template.
        added_tokens = added_tokens.replace(marker, "")
    return _choose(
        "--tool-call-parser", given, signatures, _TOOL_ALIASES, (template, added_tokens, "<tool_call>")
    )


def choose_reasoning_format(given: str, template: str = "", added_tokens: str = "") -> str | None:
    return _choose(
        "--reasoning-parser", given, REASONING_SIGNATURES, _REASONING_ALIASES, (template, added_tokens)
    )
