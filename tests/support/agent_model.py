"""A tiny checkpoint that acts as an agent: it thinks, calls `weather`, and answers once it has the result.

Its layers add nothing, so each token follows from the one before. The template picks the script by the token
with which it ends the prompt, and picks the answer only if the whole of the first turn has come back.
"""

import json
import shutil
from itertools import pairwise

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from tests.support.checkpoints import EOS, VOCAB_SIZE, tiny

THOUGHT, RESULT, ANSWER = "Hm, Oslo.", "Wet", "It rains in Oslo."
_CALL = ("<tool_call>", '{"name": "weather", ', '"arguments": {"city": ', '"Oslo"}}', "</tool_call>")
_SCRIPTS = (
    ("<|ask|>", "<think>", "Hm, ", "Oslo.", "</think>", *_CALL),
    ("<|answer|>", "It rains", " in Oslo."),
)
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nCall with <tool_call>: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% set seen = namespace(call=false, result=false) %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>"
    f"{{% set seen.call = m.reasoning_content == '{THOUGHT}' and 'Oslo' in call.function | tojson %}}"
    "{% endfor %}"
    f"{{% set seen.result = seen.call and m.role == 'tool' and m.content == '{RESULT}' %}}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<|answer|>' if seen.result else '<|ask|>' }}{% endif %}"
)


def save_agent_model(folder):
    words = [word for script in _SCRIPTS for word in script]
    source = tiny("llama")
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(words)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    config = json.loads((folder / "config.json").read_text())
    config |= {"vocab_size": VOCAB_SIZE + len(words), "max_position_embeddings": 65536, "dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config))

    with safe_open(source / "model.safetensors", "numpy") as stored:
        shapes = {name: stored.get_slice(name).get_shape() for name in stored.keys()}  # noqa: SIM118
    weights = {name: np.full(shape, "norm" in name, np.float32) for name, shape in shapes.items()}
    embedding, head = np.zeros((2, config["vocab_size"], config["hidden_size"]), np.float32)
    for script in _SCRIPTS:
        for token, following in pairwise([*map(tokenizer.token_to_id, script), EOS]):
            embedding[token, token - VOCAB_SIZE] = 1
            head[following, token - VOCAB_SIZE] = 10
    weights |= {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    save_file(weights, folder / "model.safetensors")
    return folder
