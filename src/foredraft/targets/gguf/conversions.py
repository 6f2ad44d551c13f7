"""Undoing what llama.cpp's converter does to each architecture's tensors."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from foredraft.targets.gguf.stored import GgufStored
from foredraft.targets.gguf.tensors import read_values

_GPT2_MATRICES = ("attn_qkv", "attn_output", "ffn_up", "ffn_down")


def undo_conversion(architecture: str, tensor: GgufStored, config: Any) -> GgufStored:
    """The tensor, set to read as the model has it. `config` is the model's, in transformers."""
    name = tensor.entries[0].name
    role = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    undo = _BY_ARCHITECTURE.get(architecture)
    return undo(tensor, role, config) if undo else tensor


def is_transposed(architecture: str, name: str) -> bool:
    """Whether the model keeps the file's tensor `name` as [inputs, outputs]."""
    role, _, kind = name.rpartition(".")
    if architecture == "gpt2":
        return kind == "weight" and role.endswith(_GPT2_MATRICES)
    return architecture == "gpt-oss" and name.endswith("_exps.weight")


def _changed(tensor: GgufStored, change: Callable[[Tensor], Tensor]) -> GgufStored:
    return replace(tensor, make=lambda: change(tensor.read().float()))


def _reordered(tensor: GgufStored, rows: Tensor) -> GgufStored:
    """`rows` are the file's row for each of the model's."""
    if len(tensor.shape) == 2 and not tensor.make:
        return replace(tensor, rows=rows)
    return _changed(tensor, lambda values: values[rows])


def _swapped(*shape: int) -> Tensor:
    """The order that swaps the first two axes of rows that are laid out in this shape."""
    return torch.arange(torch.Size(shape).numel()).view(shape).transpose(0, 1).flatten()


def _llama(tensor: GgufStored, role: str, config: Any) -> GgufStored:
    """The two values that RoPE turns together lie side by side, and not half a head apart."""
    if role not in ("attn_q", "attn_k"):
        return tensor
    pairs = torch.arange(tensor.shape[0]).view(-1, config.head_dim // 2, 2)
    return _reordered(tensor, pairs.transpose(1, 2).flatten())


def _norms_less_one(tensor: GgufStored, role: str, config: Any) -> GgufStored:
    """These models add one to a norm's gain, and the file has the sum."""
    if tensor.name.endswith("norm.weight"):
        return _changed(tensor, lambda gain: gain - 1)
    return tensor


def _bloom(tensor: GgufStored, role: str, config: Any) -> GgufStored:
    """The file has all queries, keys and values in turn, and the model each head's three."""
    if role != "attn_qkv":
        return tensor
    return _reordered(tensor, _swapped(3, config.n_head, config.hidden_size // config.n_head))


def _falcon(tensor: GgufStored, role: str, config: Any) -> GgufStored:
    """As Bloom, but the model has each KV head's queries, key and value."""
    if role != "attn_qkv":
        return tensor
    kv_width = config.num_kv_heads * config.head_dim
    parts = torch.arange(tensor.shape[0]).split([config.hidden_size, kv_width, kv_width])
    by_kv_head = [part.view(config.num_kv_heads, -1) for part in parts]
    return _reordered(tensor, torch.cat(by_kv_head, dim=1).flatten())


def _mamba(tensor: GgufStored, role: str, config: Any) -> GgufStored:
    if role == "ssm_a":
        return _changed(tensor, lambda decay: decay.neg().log())
    return tensor


def _qwen35(tensor: GgufStored, role: str, config: Any) -> GgufStored:
    """The file has the first value head of every key head, then the second, and so on."""
    if role != "ssm_norm":
        tensor = _norms_less_one(tensor, role, config)
    tensor = _mamba(tensor, role, config)
    key_heads = config.linear_num_key_heads
    per_key_head = config.linear_num_value_heads // key_heads
    if role in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        return _reordered(tensor, _swapped(per_key_head, key_heads))
    values = _swapped(per_key_head, key_heads, config.linear_value_head_dim)
    if role == "attn_gate":
        return _reordered(tensor, values)
    if role in ("attn_qkv", "ssm_conv1d"):
        first_value = tensor.shape[0] - len(values)  # after the queries and keys
        return _reordered(tensor, torch.cat([torch.arange(first_value), first_value + values]))
    if role == "ssm_out" and per_key_head > 1:
        return replace(tensor, columns=values.argsort())
    return tensor


def _gpt_oss(tensor: GgufStored, role: str, config: Any) -> GgufStored:
    """The model interleaves each expert's gate and up."""
    if len(tensor.entries) == 1:
        return tensor
    if tensor.transposed:
        return replace(tensor, rows=_swapped(2, config.intermediate_size))

    def read_bias() -> Tensor:
        return torch.stack([read_values(entry) for entry in tensor.entries], dim=-1).flatten(1)

    return replace(tensor, make=read_bias)


_BY_ARCHITECTURE = {
    "bloom": _bloom,
    "falcon": _falcon,
    "gemma2": _norms_less_one,
    "gemma3": _norms_less_one,
    "gpt-oss": _gpt_oss,
    "llama": _llama,
    "mamba": _mamba,
    "nemotron": _norms_less_one,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
}
