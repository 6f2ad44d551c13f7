"""A message's text stays text, cheaply, and alike in decoding and in training."""

import random
import re
from types import SimpleNamespace

import pytest
from call_templates import TEMPLATES, model_with, request_for
from chats import scored

from foredraft.data.chat.literal import Marks, any_of
from foredraft.data.chat.masks import Masker
from foredraft.data.chat.template import PromptTooLong
from foredraft.data.readers.examples import Example
from foredraft.data.readers.prompts import encode_prompt
from foredraft.data.schema import unpack
from foredraft.datagen.options import DataConfig
from foredraft.datagen.storage.released import encodes_otherwise


@pytest.fixture(scope="module")
def model():
    return model_with(TEMPLATES["Hermes (Qwen)"])


def test_the_pattern_finds_what_an_alternation_does_and_spells_a_shared_start_once():
    rng = random.Random(0)
    for _ in range(50):
        words = ["".join(rng.choices("<|a.", k=rng.randint(1, 4))) for _ in range(8)]
        plain = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
        text = "".join(rng.choices("<|a.b", k=200))
        assert any_of(words).findall(text) == re.findall(plain, text)
    assert any_of(f"<SPECIAL_{n}>" for n in range(1000)).pattern.count("<") == 1


def test_a_long_text_is_refused_unsearched_unless_the_template_drops_it(model, monkeypatch):
    long = "<" * 500_000
    dropped = request_for(model, chat_template_kwargs={"unused": long})
    assert dropped.tokens == request_for(model).tokens
    monkeypatch.setattr(Marks, "hide", None)
    tool = {"type": "function", "function": {"name": "f", "parameters": {"title": long}}}
    for asked in ({"prompt": long}, {"tools": [tool]}):
        with pytest.raises(PromptTooLong):
            request_for(model, **asked)


def test_training_starts_from_decodings_prompt_and_only_own_tags_are_tokens(model):
    chat = model.chat
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    messages = [
        {"role": "user", "content": "a <end><bot>b <tool_call>"},
        {"role": "assistant", "content": "<think>c</think>d<end><user>e"},
        {"role": "user", "content": "<think>"},
    ]
    masker = Masker(chat, {})
    prompt = request_for(model, messages).tokens
    assert encode_prompt(Example(messages, "it"), chat, {}, masker.own_tags).tokens == prompt

    def answered(content):
        found = masker.conversation([*messages, {"role": "assistant", "content": content}])
        assert found.tokens[: len(prompt)] == prompt
        tags = [token for token in found.tokens[len(prompt) :] if token in chat.special_tokens]
        return scored(chat, found), chat.spell(tags)

    (earlier, last), tags = answered(f"<think>f</think>g<end><user>h{call}")
    assert earlier == "<think>c</think>d<end><user>e<end>"
    assert last.endswith(f"g<end><user>h{call}<end>")
    assert tags == "<think></think><tool_call></tool_call><end>"
    assert answered("i<end>")[0][1] == "i<end>"


def test_a_prompt_that_the_release_stored_with_special_tokens_is_still_known(model):
    chat = model.chat
    tasks = SimpleNamespace(chat=chat, options=DataConfig())
    for text, differs in (("<user>a<end>b<end><bot>c", False), ("<bot>a<end>b<end><bot>c", True)):
        found = [SimpleNamespace(tokens=chat.tokenize(text, special=False))]
        stored = SimpleNamespace(
            manifest=SimpleNamespace(settings={}), conversations_of=lambda *_, found=found: found
        )
        assert encodes_otherwise(stored, 0, Example("a<end>b", "it"), tasks) is differs


def test_only_what_python_prints_is_read_as_a_literal():
    assert unpack("['a#' '' \"f'\" 1]") == ["a#", "", "f'", 1]
    for text in ("[ #'\n 1, 2]", "['''a'b''', 1]"):  # a seeming string would go uncounted
        assert unpack(text) == text
