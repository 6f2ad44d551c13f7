"""A GGUF file's tokenizer, chat template and end tokens, against the model's own."""

import json
import logging

import numpy as np
import pytest
import tiny
import tiny_gguf
from gguf import TokenType
from tiny_gguf import SMALL
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import GPT2Tokenizer, LlamaTokenizer, Qwen2Tokenizer

from foredraft import Engine
from foredraft.data.chat.template import Chat
from foredraft.targets.gguf.file import GgufFile
from foredraft.targets.gguf.tokenizer import build_tokenizer, read_end_tokens
from foredraft.targets.source import DeviceConfig, TargetSource

TEXTS = [
    "Hello world, it's 2024 and they'RE 1234567 strong!",
    "def f(x):\n    return x  +  1\n\n\tdone  ",
    "naïve café, cafe\u0301, 日本語 🙂",
]
END = "<|endoftext|>"
NOT_ASCII = "<\uff5cUser\uff5c>"  # as DeepSeek spells its special tokens


def file_with(tmp_path, **keys):
    """Only a tokenizer, with these keys under tokenizer.ggml."""
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    tensors = {"unused": (np.ones(1, np.float32), tiny_gguf.Type.F32)}
    return GgufFile(tiny_gguf.write(tmp_path / "t.gguf", "llama", metadata, tensors))


def trained(pre_tokenizer, texts, **options):
    """The vocabulary and merges of a BPE."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(show_progress=False, **options))
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


@pytest.fixture(scope="module")
def byte_level():
    """Its merges cross every boundary, so a wrong rule of splitting gives other tokens."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [text[at : at + 3] for text in TEXTS for at in range(len(text))]
    alphabet = to_bytes.alphabet()
    return trained(to_bytes, pieces, initial_alphabet=alphabet, special_tokens=[END, NOT_ASCII])


def byte_level_file(tmp_path, byte_level, **keys):
    vocabulary, merges = byte_level
    return file_with(
        tmp_path,
        model="gpt2",
        tokens=sorted(vocabulary, key=vocabulary.get),
        token_type=[int(TokenType.CONTROL)] * 2 + [int(TokenType.NORMAL)] * (len(vocabulary) - 2),
        merges=[" ".join(pair) for pair in merges],
        **keys,
    )


@pytest.mark.parametrize("rule", ["gpt-2", "qwen2", "smollm"])
def test_byte_level_tokens_are_the_models_own(rule, byte_level, tmp_path):
    vocabulary, merges = byte_level
    own_class = Qwen2Tokenizer if rule == "qwen2" else GPT2Tokenizer
    own = own_class(vocab=vocabulary, merges=merges, extra_special_tokens=[NOT_ASCII])
    if rule == "smollm":
        steps = [pre_tokenizers.Digits(individual_digits=True), own.backend_tokenizer.pre_tokenizer]
        own.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    ours = build_tokenizer(byte_level_file(tmp_path, byte_level, pre=rule))
    for text in [*TEXTS, f"{NOT_ASCII} a{END}b"]:
        ids = own.encode(text)
        assert ours.encode(text) == ids
        assert ours.decode(ids) == own.decode(ids)
    assert ours.decode(ids, skip_special_tokens=True) == " ab"


def test_a_file_that_names_no_rule_is_warned_of(byte_level, tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "foredraft"):
        ours = build_tokenizer(byte_level_file(tmp_path, byte_level))
    assert ours.decode(ours.encode(TEXTS[2])) == TEXTS[2]
    assert "does not say how to split text" in caplog.text


def test_sentencepiece_merges_come_from_the_scores(tmp_path):
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary, merges = trained(pre_tokenizers.Metaspace(), TEXTS[:1], special_tokens=reserved)
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL, *[TokenType.BYTE] * 256]
    kinds += [TokenType.NORMAL] * (len(tokens) - len(kinds))
    scores = [-float(index) for index in range(len(tokens))]
    file = file_with(
        tmp_path, model="llama", tokens=tokens, scores=scores, token_type=[*map(int, kinds)]
    )
    ours, own = build_tokenizer(file), LlamaTokenizer(vocab=vocabulary, merges=merges)
    for text in TEXTS:
        ids = own.encode(text, add_special_tokens=False)
        assert ours.encode(text) == [1, *ids]
        assert ours.decode(ids) == text


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (["a", "</s>", "<|im_start|>", "<|im_end|>", "<stop>"], [1, 4, 3]),
        (["a", "<|return|>", "<|end|>", "<|call|>", "<stop>"], [1, 4, 3]),
    ],
)
def test_end_tokens_are_those_stated_and_those_known_by_spelling(tokens, expected, tmp_path):
    file = file_with(tmp_path, tokens=tokens, eos_token_id=1, eot_token_id=4)
    assert read_end_tokens(file) == expected


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    return tiny_gguf.make_original(folder, vocab_size=tiny.VOCABULARY + 28, **SMALL)


def chat_of(name):
    return Chat(TargetSource(name, DeviceConfig(device="cpu")))


def test_the_template_is_the_files_and_padding_is_no_token(original, tmp_path):
    path = tiny_gguf.convert(original, tmp_path / "m.gguf", "F16")
    thinking = {"enable_thinking": True}
    assert chat_of(path).encode("hi", thinking) == chat_of(original).encode("hi", thinking)
    assert len(build_tokenizer(GgufFile(path))) == tiny.VOCABULARY


@pytest.mark.parametrize("template", ["{{ bos_token }}x", "x"])
def test_a_prompt_starts_with_one_bos_token(template, original, tmp_path):
    metadata = {
        "tokenizer.chat_template": template,
        "tokenizer.ggml.bos_token_id": 3,
        "tokenizer.ggml.add_bos_token": True,
    }
    path = tiny_gguf.convert(original, tmp_path / "m.gguf", "F16", metadata=metadata)
    assert chat_of(path).encode("hi", {}).tokens == [3, *tiny.byte_tokenizer().encode("x")]


def test_an_answer_stops_at_the_files_end_of_turn(original, tmp_path):
    first, *_ = tiny.greedy(original, [7, 8, 9], 1)
    metadata = {"tokenizer.ggml.eot_token_id": first}
    path = tiny_gguf.convert(original, tmp_path / "m.gguf", "F32", metadata=metadata)
    result = Engine.load(path, device="cpu").generate([7, 8, 9], max_new_tokens=8)
    assert first != 0 and (result.token_ids, result.finish_reason) == ([first], "stop")
