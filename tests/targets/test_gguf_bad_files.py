"""A damaged, foreign or newer GGUF file gets one line, before any weight is read."""

import struct
import tracemalloc

import families
import numpy as np
import pytest
import tiny_gguf
from tiny_gguf import SMALL, Type

from foredraft import ForedraftError
from foredraft.cli.main import main
from foredraft.targets.gguf.header import read_header
from foredraft.targets.source import TargetSource

HUGE = struct.pack("<Q", 1 << 60)
MILLION = struct.pack("<Q", 10**6)  # as many tokens as a sound file may have
NORM = b"output_norm.weight"  # then its dimensions (4 bytes), size (8), type (4) and offset (8)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny_gguf.make_original(tmp_path_factory.mktemp("original"), **SMALL)


@pytest.fixture(scope="module")
def sound(original, tmp_path_factory):
    path = tmp_path_factory.mktemp("sound") / "m.gguf"
    return tiny_gguf.convert(original, path, "Q8_0").read_bytes()


@pytest.fixture
def refusal(capfd, monkeypatch):
    """A function that gives the line with which `generate` refuses a target."""
    monkeypatch.setattr(TargetSource, "load", lambda *_: pytest.fail("the target was loaded"))

    def refusal(path, *flags):
        capfd.readouterr()
        status = main(["generate", str(path), "--prompt", "hi", "--device", "cpu", *flags])
        out, err = capfd.readouterr()
        assert (status, out, err.count("\n")) == (2, "", 1)
        return err

    return refusal


def patched(after, skip, new):
    """Overwrites the bytes that start `skip` past the first `after`."""

    def change(data):
        at = data.index(after) + len(after) + skip
        return data[:at] + new + data[at + len(new) :]

    return change


BYTES = {
    "empty": (lambda data: b"", "it is empty"),
    "cut in the counts": (lambda data: data[:12], "header breaks off at byte 8"),
    "cut in the tokens": (lambda data: data[:2000], "damaged or cut short"),
    "cut in the weights": (lambda data: data[:-100], "its tensors need"),
    "a web page": (lambda data: b"<html>Not found</html>", "is not a GGUF file"),
    "a pointer": (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "GGML": (lambda data: b"tjgg" + data[4:], "GGML format that came before"),
    "older": (patched(b"GGUF", 0, b"\1"), "version 1, and this release reads 2 and 3; convert"),
    "newer": (patched(b"GGUF", 0, b"\4"), "version 4, and this release reads 2 and 3; upgrade"),
    "big-endian": (patched(b"GGUF", 0, b"\0\0\0\3"), "is big-endian"),
    "tensor count": (patched(b"GGUF", 4, HUGE), "846,976 tensors, which it cannot hold"),
    "key count": (patched(b"GGUF", 12, HUGE), "846,976 keys, which it cannot hold"),
    "string length": (patched(b"GGUF", 20, HUGE), "header breaks off at byte 32"),
    "string count": (patched(b"ggml.tokens", 8, MILLION), "claims 1,000,000 items"),
    "number count": (patched(b"ggml.token_type", 8, MILLION), "claims 1,000,000 items"),
    "value type": (patched(b"block_count", 0, b"\x63"), "holds a value of type 99"),
    "nested array": (patched(b"ggml.tokens", 4, b"\x09"), "holds a value of type 9"),
    "dimensions": (patched(NORM, 0, b"\xff\xff\xff\xff"), "has 4294967295 dimensions"),
    "tensor size": (patched(NORM, 4, HUGE), "its tensors need"),
    "no size": (patched(NORM, 4, bytes(8)), "has shape [0]"),
    "tensor type": (patched(NORM, 12, b"\xc8"), "in type 200, which the gguf package does not"),
    "offset": (patched(NORM, 16, HUGE), "its tensors need"),
    "overlap": (patched(NORM, 16, bytes(8)), "overlap"),
    "unaligned": (patched(NORM, 16, b"\1"), "is not aligned"),
    "architecture": (patched(b"architecture", 12, b"ll\nmb"), r"architecture 'll\nmb', which is"),
}


@pytest.mark.parametrize("name", BYTES)
def test_damaged_bytes(name, sound, tmp_path, refusal):
    change, message = BYTES[name]
    path = tmp_path / "m.gguf"
    path.write_bytes(change(sound))
    line = refusal(path)
    assert message in line and str(path) in line


@pytest.mark.parametrize("name", ["tensor count", "string count", "number count", "tensor size"])
def test_a_false_count_takes_no_memory(name, sound, tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(BYTES[name][0](sound))
    tracemalloc.start()
    try:
        with pytest.raises(ForedraftError):
            read_header(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * len(sound)


def test_a_file_that_is_cut_anywhere_is_refused(sound, tmp_path):
    path = tmp_path / "m.gguf"
    for length in [*range(64), *range(64, 7000, 41), *range(7000, len(sound), 9973)]:
        path.write_bytes(sound[:length])
        with pytest.raises(ForedraftError, match=r"cut short|not a GGUF file"):
            read_header(path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.alignment", 3, "is no power of two"),
        ("general.type", "adapter", "is a LoRA adapter"),
        ("general.type", "mmproj", "is a multimodal projector"),
        ("llama.attention.causal", False, "is an embedding model"),
        ("llama.block_count", 10**9, "claims 1,000,000,000 layers, and has tensors for 2"),
        ("llama.block_count", "two", "its llama.block_count is 'two'"),
        ("llama.embedding_length", None, "it has no llama.embedding_length"),
        ("llama.embedding_length", 1 << 30, "has shape [260, 64], not [260, 1073741824]"),
        ("llama.feed_forward_length", 1 << 40, "is 1099511627776"),
        ("llama.feed_forward_length", "wide", "transformers rejects its sizes"),
        ("llama.attention.head_count", 0, "its llama.attention.head_count is 0"),
        ("llama.attention.layer_norm_rms_epsilon", float("nan"), "epsilon' is nan"),
        ("llama.attention.layer_norm_rms_epsilon", -0.5, "epsilon' is -0.5"),
        ("llama.rope.freq_base", float("inf"), "its llama.rope.freq_base is inf"),
        ("llama.expert_count", 10**9, "does not have its experts"),
        ("llama.rope.scaling.type", "newer", "has the RoPE scaling 'newer'"),
        ("llama.rope.dimension_count", 8, "turns only part of each head"),
        ("tokenizer.ggml.tokens", None, "has no tokenizer"),
        ("tokenizer.ggml.model", "rwkv", "has a tokenizer of the kind 'rwkv'"),
        ("tokenizer.ggml.pre", "newer", "has the pre-tokenizer 'newer'"),
        ("tokenizer.ggml.eos_token_id", 260, "its eos token, 260, is not in its vocabulary"),
        ("tokenizer.ggml.merges", ["no such"], "the merge 'no such' is not of its tokens"),
        ("tokenizer.ggml.token_type", [1], "does not have one value for each token"),
        ("split.count", 3, "is one of 3 shards"),
    ],
)
def test_a_bad_key(key, value, message, original, tmp_path, refusal):
    path = tiny_gguf.convert(original, tmp_path / "m.gguf", "F16", metadata={key: value})
    assert message in refusal(path)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("blk.1.ffn_up.weight", None, "lacks the tensor blk.1.ffn_up.weight"),
        ("blk.1.newer.weight", (np.ones(8, np.float32), Type.F32), "does not use, blk.1.newer"),
        ("output_norm.weight", (np.ones(8, np.float32), Type.F32), "has shape [8], not [64]"),
        ("output_norm.weight", (np.ones(64, np.int32), Type.I32), "I32, which gguf cannot widen"),
        ("rope_freqs.weight", (np.arange(1, 9, dtype=np.float32), Type.F32), "not Llama 3's"),
    ],
)
def test_a_bad_tensor(name, tensor, message, original, tmp_path, refusal):
    def edit(tensors):
        tensors.pop(name, None)
        if tensor:
            tensors[name] = tensor

    assert message in refusal(tiny_gguf.convert(original, tmp_path / "m.gguf", "F16", edit=edit))


@pytest.mark.parametrize("family", ["bloom", "gpt2"])
def test_a_missing_head_count_is_not_guessed(family, tmp_path, refusal):
    original = tiny_gguf.make_original(tmp_path / "original", family, **SMALL | families.NO_GQA)
    key = f"{family}.attention.head_count"
    path = tiny_gguf.convert(original, tmp_path / "m.gguf", "F16", metadata={key: None})
    assert f"it has no {key}" in refusal(path)


def test_shards_must_all_be_there_and_in_their_places(original, tmp_path, refusal):
    tiny_gguf.convert(original, tmp_path / "m.gguf", "F16", max_tensors=8)
    first, second, third = sorted(tmp_path.glob("m-*.gguf"))
    second.write_bytes(third.read_bytes())
    assert f"{second} is not shard 2 of the 3" in refusal(first)
    second.unlink()
    assert f"{second} is missing" in refusal(first)


def test_a_damaged_drafter_is_refused_too(original, sound, tmp_path, refusal):
    path = tmp_path / "m.gguf"
    path.write_bytes(sound[:-100])
    assert f"{path} is damaged or cut short" in refusal(original, "--drafter", str(path))


@pytest.mark.parametrize("flags", [["--adapter", "lora"], ["--hub-kernels"]])
def test_flags_that_do_not_apply(flags, sound, tmp_path, refusal):
    path = tmp_path / "m.gguf"
    path.write_bytes(sound)
    assert f"{flags[0]} does not apply to the GGUF file" in refusal(path, *flags)
