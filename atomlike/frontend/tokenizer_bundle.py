"""A model's tokenizer, chat template and output formats. They load while the engine starts."""

from dataclasses import dataclass, field
from pathlib import Path

from atomlike import hub
from atomlike.config import EngineConfig
from atomlike.errors import ConfigError, RequestError
from atomlike.frontend.request_defaults import RequestDefaults, load_defaults
from atomlike.models.loader.checkpoint import read_config
from atomlike.models.registry import read_spec
from atomlike.text.chat import ChatTemplate, load_template
from atomlike.text.formats import choose_reasoning_format, choose_tool_format
from atomlike.text.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class TokenizerBundle:
    """With `skip_tokenizer_init`, the first three fields are None."""

    folder: Path | None  # The local folder of the checkpoint.
    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    tool_format: str | None
    reasoning_format: str | None
    defaults: RequestDefaults = field(default_factory=RequestDefaults)


def load_bundle(
    config: EngineConfig, tool_call_parser: str = "auto", reasoning_parser: str = "auto"
) -> TokenizerBundle:
    folder = tokenizer = template = None
    if not config.skip_tokenizer_init:
        folder = hub.locate(config.model, config.revision)
        # If the model is unsupported and also has no tokenizer, the first is the more useful error.
        read_spec(read_config(config))
        source = hub.locate_tokenizer(*config.tokenizer_source)
        tokenizer = load_tokenizer(source, trust_remote_code=config.trust_remote_code)
        template = load_template(source, tokenizer, config.chat_template, tool_call_parser)
    if template and config.default_chat_template_kwargs:
        _check_variables(template, config)
    # "auto" recognizes a format by its markers in the template and among the added tokens.
    evidence = template.source if template else "", " ".join(tokenizer.added if tokenizer else ())
    return TokenizerBundle(
        folder,
        tokenizer,
        template,
        choose_tool_format(tool_call_parser, *evidence),
        choose_reasoning_format(reasoning_parser, *evidence),
        load_defaults(config),
    )


def _check_variables(template: ChatTemplate, config: EngineConfig) -> None:
    """Refuse at start-up a default that every request would be blamed for."""
    try:
        template.render([{"role": "user", "content": "Hi"}], variables=config.default_chat_template_kwargs)
    except RequestError as error:
        if error.field == "chat_template_kwargs":
            raise ConfigError(f"--default-chat-template-kwargs: {error.reason}") from None
