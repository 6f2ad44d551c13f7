"""A tokenizer of bytes under any chat template, and reading a loss mask back as text."""

import itertools
from types import SimpleNamespace

import tiny

from foredraft.data.chat.template import Chat


def chat_with(template, tokenizer=None):
    spec = SimpleNamespace(end_tokens=(0,), sees_images=False, name="it", context=4096)
    tokenizer = tokenizer or tiny.byte_tokenizer(template)
    spec.vocabulary = max(260, len(tokenizer))
    return Chat(SimpleNamespace(spec=spec, tokenizer=tokenizer, is_gguf=False))


def scored(chat, text):
    runs = itertools.groupby(zip(*text, strict=True), lambda pair: pair[1])
    return [chat.spell([token for token, _ in run]) for flag, run in runs if flag]
