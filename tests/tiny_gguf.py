"""Tiny random models as GGUF files, written with `gguf` the way llama.cpp's converter does.

path = make_gguf(tmp_path)                       # a Llama in Q4_K_M's mix of types
reference = tiny.reference(widened_twin(path))   # transformers, on the file's own values
"""

import json
import math
import shutil

import gguf
import numpy as np
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

Type = gguf.GGMLQuantizationType

# A row must be whole blocks, of 256 in the K types.
SIZES = tiny.SIZES | {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "head_dim": 64,
}
SPREAD = 0.06  # of the matrices' values
# As in a real Q4_K_M file, Q, K and V are not all of one type.
MIXES = {"Q4_K_M": {"": "Q4_K", "attn_v": "Q6_K", "ffn_down": "Q6_K", "token_embd": "Q6_K"}}
# `gguf` cannot quantise to these. By type: where a block's fp16 scales lie, and their ratio.
_RANDOM_BLOCKS = {
    "Q2_K": {80: 1, 82: 1.5},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
    "IQ4_NL": {0: 1},
}
_ARCHITECTURES = {"mistral": "llama"}


def make_gguf(folder, family="llama", kind="Q4_K_M", seed=0, **config):
    """FOLDER/tiny-KIND.gguf. Its source is left in FOLDER/original."""
    original = make_original(folder / "original", family, seed, **config)
    return convert(original, folder / f"tiny-{kind}.gguf", kind)


def make_original(folder, family="llama", seed=0, **config):
    """As `tiny.make_target`, in sizes that every type fits."""
    torch.manual_seed(seed)
    fields = {name: value for name, value in (SIZES | config).items() if value is not tiny.UNSET}
    model = tiny.randomize(AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields)))
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, SPREAD)
    model.save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    return folder


def widened_twin(path):
    """The folder of the same model as safetensors, with the values that the file stands for."""
    return path.with_suffix(".widened")


def convert(original, path, kind="Q4_K_M", metadata=None, edit=None, max_tensors=0):
    """Write the folder `original` as a GGUF file, and its `widened_twin`. Returns `path`.

    `kind` is a type, or one of `MIXES`. The types that `gguf` cannot write get random blocks.
    `metadata` adds keys, or with None drops them. `edit` may change the dict of tensors, which are
    (array, type) by name. With `max_tensors`, the file is split, into shards named after `path`.
    """
    config = AutoConfig.from_pretrained(original)
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    (member,) = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(member, config.num_hidden_layers)
    rng = np.random.default_rng(0)
    tensors, widened = {}, {}
    for name, values in load_file(original / "model.safetensors").items():
        in_file = names.get_name(name, (".weight", ".bias"))
        role = in_file.split(".")[-2]
        mix = MIXES.get(kind, {"": kind})
        ggml_type = Type[mix.get(role, mix[""])] if values.ndim == 2 else Type.F32
        data = _quantize(values.float().numpy(), ggml_type, rng)
        widened[name] = torch.from_numpy(gguf.dequantize(data, ggml_type).copy())
        if architecture == "llama" and role in ("attn_q", "attn_k"):
            halves = data.reshape(-1, 2, config.head_dim // 2, *data.shape[1:])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        tensors[in_file] = (data, ggml_type)
    if config.rope_parameters["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = (_llama3_divisors(config), Type.F32)
    if edit:
        edit(tensors)

    keys = {f"{architecture}.{key}": value for key, value in _model_keys(config).items()}
    keys |= _tokenizer_keys(original, config)
    keys["general.file_type"] = int(getattr(gguf.LlamaFileType, f"MOSTLY_{kind}", 0))
    write(path, architecture, keys | (metadata or {}), tensors, max_tensors)
    twin = shutil.copytree(original, widened_twin(path), dirs_exist_ok=True)
    save_file(widened, twin / "model.safetensors", metadata={"format": "pt"})
    return path


def write(path, architecture, metadata, tensors, max_tensors=0):
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=max_tensors)
    for key, value in metadata.items():
        if type(value) is int and 0 <= value < 2**32:
            writer.add_uint32(key, value)
        elif type(value) is int:
            writer.add_int64(key, value)
        elif value is not None and value != []:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, ggml_type) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _quantize(values, ggml_type, rng):
    if ggml_type.name not in _RANDOM_BLOCKS:
        return gguf.quantize(values, ggml_type)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    blocks = rng.integers(256, size=(values.size // block_size, block_bytes), dtype=np.uint8)

    def set_scales(scale):
        for at, ratio in _RANDOM_BLOCKS[ggml_type.name].items():
            blocks[:, at : at + 2] = np.float16([ratio * scale]).view(np.uint8)

    set_scales(1)
    set_scales(SPREAD / gguf.dequantize(blocks[:64], ggml_type).std())
    return blocks.reshape(*values.shape[:-1], -1)


def _llama3_divisors(config):
    rope = config.rope_parameters
    divisors = []
    for pair in range(0, config.head_dim, 2):
        wavelength = math.tau * rope["rope_theta"] ** (pair / config.head_dim)
        turns = rope["original_max_position_embeddings"] / wavelength
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = min(1, max(0, (turns - low) / (high - low)))
        divisors.append(1 / ((1 - kept) / rope["factor"] + kept))
    return np.float32(divisors)


def _model_keys(config):
    rope = config.rope_parameters
    keys = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"] = rope["rope_type"]
        keys["rope.scaling.factor"] = float(rope["factor"])
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    return keys


def _tokenizer_keys(original, config):
    saved = json.loads((original / "tokenizer.json").read_text())
    tokens = sorted(saved["model"]["vocab"], key=saved["model"]["vocab"].get)
    special = {token["content"] for token in saved["added_tokens"]}
    kinds = [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    padding = range(len(tokens), config.vocab_size)
    template = original / "chat_template.jinja"
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{index}]" for index in padding],
        "tokenizer.ggml.token_type": [*map(int, kinds + [gguf.TokenType.UNUSED] * len(padding))],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in saved["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": config.eos_token_id,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": template.read_text() if template.exists() else None,
    }
