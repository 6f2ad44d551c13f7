"""Tiny random models as GGUF files, written with `gguf` the way llama.cpp's converter does.

path = make_gguf(tmp_path)                       # a Llama in Q4_K_M's mix of types
reference = tiny.reference(widened_twin(path))   # transformers, on the file's own values
"""

import json
import shutil

import gguf
import gguf_layouts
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
# Enough for the types whose blocks hold 32 values.
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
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
# The converter leaves these matrices in fp32.
_UNQUANTISED = (
    "conv",
    "ffn_gate_inp",
    "ffn_gate_inp_shexp",
    "position_embd",
    "ssm_a",
    "ssm_conv1d",
)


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
    architecture = gguf_layouts.architecture_of(config)
    tensors, widened = _converted(config, load_file(original / "model.safetensors"), kind)
    for name, divisors in gguf_layouts.rope_tensors(config).items():
        tensors[name] = (np.float32(divisors), Type.F32)
    if edit:
        edit(tensors)

    model_keys = gguf_layouts.model_keys(config)
    keys = {f"{architecture}.{key}": value for key, value in model_keys.items()}
    keys |= _tokenizer_keys(original, config)
    if hasattr(gguf.LlamaFileType, f"MOSTLY_{kind}"):
        keys["general.file_type"] = int(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    write(path, architecture, keys | (metadata or {}), tensors, max_tensors)
    twin = shutil.copytree(original, widened_twin(path), dirs_exist_ok=True)
    save_file(widened, twin / "model.safetensors", metadata={"format": "pt"})
    return path


def _converted(config, checkpoint, kind):
    """The file's tensors, and the checkpoint with the values that those stand for.

    The layout is applied to each value's index, which shows where to put its widened value back.
    """
    values = torch.cat([tensor.flatten().float() for tensor in checkpoint.values()]).numpy()
    indices, start = {}, 0
    for name, tensor in checkpoint.items():
        indices[name] = np.arange(start, start + tensor.numel()).reshape(tensor.shape)
        start += tensor.numel()
    mix = MIXES.get(kind, {"": kind})
    rng = np.random.default_rng(0)
    tensors = {}
    for name, index in gguf_layouts.laid_out(config, indices).items():
        index = np.ascontiguousarray(index)
        role = gguf_layouts.role_of(name)
        is_matrix = index.ndim > 1 and name.endswith(".weight") and index.shape[-1] % 32 == 0
        if is_matrix and role not in _UNQUANTISED:
            ggml_type = Type[mix.get(role, mix[""])]
            tensors[name] = (_quantize(values[index], ggml_type, rng), ggml_type)
            values[index] = gguf.dequantize(*tensors[name])
        else:
            tensors[name] = (gguf_layouts.stored_values(config, name, values[index]), Type.F32)
    return tensors, {name: torch.from_numpy(values[index]) for name, index in indices.items()}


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
