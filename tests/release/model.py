"""A tiny Llama whose every byte is fixed, so that its tokens can be compared between releases.

`tests.support.checkpoints` will not do, because its weights depend on torch's random numbers and on
`transformers`. These are float32, so that no rounding to 16 bits magnifies a difference in the last bit.
"""

import hashlib
import json
import math

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_VOCABULARY, _HIDDEN, _INTERMEDIATE, _KV_WIDTH, _LAYERS = 259, 64, 96, 32, 2
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "vocab_size": _VOCABULARY,
    "hidden_size": _HIDDEN,
    "intermediate_size": _INTERMEDIATE,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LAYER_SHAPES = {
    "input_layernorm": (_HIDDEN,),
    "self_attn.q_proj": (_HIDDEN, _HIDDEN),
    "self_attn.k_proj": (_KV_WIDTH, _HIDDEN),
    "self_attn.v_proj": (_KV_WIDTH, _HIDDEN),
    "self_attn.o_proj": (_HIDDEN, _HIDDEN),
    "post_attention_layernorm": (_HIDDEN,),
    "mlp.gate_proj": (_INTERMEDIATE, _HIDDEN),
    "mlp.up_proj": (_INTERMEDIATE, _HIDDEN),
    "mlp.down_proj": (_HIDDEN, _INTERMEDIATE),
}
# The template opens a thinking block on request, so that replies can hold reasoning. The server finds its
# reasoning parser by the closing tag.
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>{% endif %}{% endif %}{# </think> #}"
)


def write_model(folder, noise=0.0):
    """`noise` changes each weight by up to that share, to show whether a token was a near tie."""
    shapes = {"model.embed_tokens": (_VOCABULARY, _HIDDEN), "model.norm": (_HIDDEN,)}
    shapes["lm_head"] = (_VOCABULARY, _HIDDEN)
    for layer in range(_LAYERS):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in _LAYER_SHAPES.items()}
    weights = {}
    for name, shape in shapes.items():
        values = _uniform(name, shape)
        values = 1 + values / 4 if len(shape) == 1 else values / (2 if name == "lm_head" else 4)
        weights[f"{name}.weight"] = (values * (1 + noise * _uniform(f"{name} noise", shape))).astype("<f4")
    folder.mkdir(parents=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    _write_tokenizer(folder)
    return folder


def _uniform(name, shape):
    """Multiples of 1/128 from -1 to 1, which depend on `name` alone."""
    data = hashlib.shake_256(name.encode()).digest(math.prod(shape))
    return np.frombuffer(data, np.int8).reshape(shape) / 128


def _write_tokenizer(folder):
    """One token for each byte."""
    tokens = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": _SPECIAL_TOKENS[2], "chat_template": _CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
