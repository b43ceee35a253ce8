"""Small tokenizers of each kind, built in memory."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from atomlike.text.tokenizer import load_tokenizer

CHATML = ("<|im_start|>", "<|im_end|>")


def save(folder, inner, **settings):
    inner.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return load_tokenizer(folder)


def byte_level(folder, special=CHATML, plain=(), **settings):
    """A token for each byte, so every character outside ASCII takes several."""
    merges = [("Ġ", "a"), ("<", "|"), ("|", ">"), ("Ã", "©"), ("©", "a")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    inner = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(list(special))
    inner.add_tokens([AddedToken(text, normalized=True) for text in plain])
    return save(folder, inner, **settings)


def sentencepiece(folder, **settings):
    """Like Llama 2's, this has a space marker, a leading space, byte fallback and an automatic BOS."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abc<>/s", "▁a", "▁b"]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    inner = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], unk_token="<unk>", byte_fallback=True))
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    inner.decoder = decoders.Sequence(list(steps))
    inner.add_special_tokens(["<unk>", "<s>", "</s>"])
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return save(folder, inner, bos_token="<s>", eos_token="</s>", **settings)


def word_level(folder):
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["?", "a", "b", "c"])}, "?"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return save(folder, inner)
