"""Chat templates for the checkpoints that have a Python encoder in place of one, as DeepSeek's newer ones do.

The encoder is never run. Its logic is written out in templates/, and the wording of its prompts is read
from its string constants, because that changes from one release of a model to the next.
"""

import ast
import json
import logging
import re
from collections.abc import Container
from pathlib import Path
from typing import Any

from atomlike.text.tagged import DSML

_TEMPLATES = Path(__file__).with_name("templates")
# For each encoder, this is a token that tells its vocabulary from those of the later ones.
_ENCODERS = {"encoding_dsv4": "<｜latest_reminder｜>", "encoding_dsv32": DSML}

logger = logging.getLogger(__name__)


def template_for_encoder(folder: Path, added_tokens: Container[str]) -> str | None:
    """The template that stands in for the checkpoint's encoder, or None if it has none that is known.

    Quantized copies may lack the encoder's file, so they are recognized by their vocabulary.
    """
    files = {path.stem: path for path in folder.glob("encoding/encoding_*.py")}
    known = (name for name, token in _ENCODERS.items() if (name in files if files else token in added_tokens))
    if (name := next(known, None)) is None:
        return None
    wording = _wording(_constants(files[name]) if files else {})
    if "tools_prompt" not in wording:
        logger.warning(
            "cannot read the prompts of %s, so tools are described in other words than the model was trained "
            "on, and reasoning_effort has no effect; copy that file from the original checkpoint",
            folder / "encoding" / f"{name}.py",
        )
    return supplied_template(name, **wording)


def supplied_template(name: str, **wording: Any) -> str:
    settings = "".join(
        f"{{%- set {key} = {json.dumps(value, ensure_ascii=False)} %}}\n" for key, value in wording.items()
    )
    return settings + "".join((_TEMPLATES / f"{part}.jinja").read_text("utf-8") for part in ("dsml", name))


def _wording(constants: dict[str, Any]) -> dict[str, Any]:
    """The variables of the templates that the encoder's constants give."""
    wording: dict[str, Any] = {}
    tools = constants.get("TOOLS_TEMPLATE", constants.get("TOOLS_SYSTEM_TEMPLATE"))
    if isinstance(tools, str) and "{tool_schemas}" in tools:
        # Its other fields have the names of further constants.
        wording["tools_prompt"] = re.sub(r"\{(\w+)\}", lambda it: str(constants.get(it[1], it[0])), tools)
    if isinstance(prompts := constants.get("REASONING_EFFORT_PROMPTS"), dict):
        wording["effort_prompts"] = {str(level): str(prompt) for level, prompt in prompts.items()}
        wording["default_effort"] = str(constants.get("DEFAULT_REASONING_EFFORT"))
    elif isinstance(prompt := constants.get("REASONING_EFFORT_MAX"), str):
        wording["effort_prompts"] = {"high": "", "max": prompt}
    return wording


def _constants(path: Path) -> dict[str, Any]:
    """The names that a module sets to literals, or none if it cannot be parsed."""
    try:
        statements = ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError, RecursionError):
        return {}
    constants = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                try:
                    constants[name] = ast.literal_eval(value)
                except (ValueError, TypeError):
                    continue
    return constants
