"""The native decoder under Megatron's tensor and sequence parallelism.

Each rank holds some attention heads and some of each MLP's intermediate width. Between those
blocks it holds a slice of the tokens, so the residual stream and its norms are split too. Every
rank has the whole embedding and head.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.distributed.group import Group
from foredraft.kernels.operands import Attend
from foredraft.nn.layers import LayerShape
from foredraft.nn.weights import Stored


class TensorParallelShard:
    """One rank's shard of the decoder's layers: their shape, their weights and the forward pass."""

    def __init__(self, shape: LayerShape, group: Group, name: str) -> None:
        """`shape` is that of a whole layer, and `name` is the target's, for messages."""
        heads, kv_heads = _shard_heads(shape, group, name)
        mlp = group.shard_slice(shape.mlp_width)
        self.group = group
        self.shape = replace(
            shape, heads=_length(heads), kv_heads=_length(kv_heads), mlp_width=_length(mlp)
        )
        q_features = slice(heads.start * shape.head_dim, heads.stop * shape.head_dim)
        kv_features = slice(kv_heads.start * shape.head_dim, kv_heads.stop * shape.head_dim)
        # The output features that this rank computes.
        self._column_parallel = {
            "q_proj": q_features,
            "k_proj": kv_features,
            "v_proj": kv_features,
            "gate_proj": mlp,
            "up_proj": mlp,
        }
        # The input features that this rank reads. The ranks' outputs are summed.
        self._row_parallel = {"o_proj": q_features, "down_proj": mlp}

    def shard_tensor(self, key: str, stored: Stored) -> Stored:
        """This rank's shard of the checkpoint's tensor `key`."""
        module, kind = key.split(".")[-2:]
        if module in self._column_parallel:
            return stored.derived(lambda whole: whole[self._column_parallel[module]])
        if module not in self._row_parallel:
            return stored
        if kind == "weight":
            return stored.derived(lambda whole: whole[:, self._row_parallel[module]].contiguous())
        # A row-parallel bias must enter the ranks' sum only once.
        return stored if self.group.is_first_rank else stored.derived(torch.zeros_like)

    def forward(
        self, decoder: Any, attend: Attend, x: Tensor, aux_layers: tuple[int, ...]
    ) -> tuple[Tensor, ...]:
        """The whole decoder's forward pass, from the embeddings `x`, [tokens, width].

        Every rank gets the final hidden states and then each aux layer's, all [tokens, width].
        """
        group = self.group
        num_tokens = len(x)

        def norm_and_gather(norm: torch.nn.Module, shard: Tensor) -> Tensor:
            # With fewer tokens than ranks, some shards are empty.
            return group.all_gather(norm(shard) if len(shard) else shard, num_tokens)

        residual = x[group.shard_slice(num_tokens)]  # [this rank's tokens, width]
        aux_shards = [residual] if 0 in aux_layers else []
        for index, layer in enumerate(decoder.layers, start=1):
            hidden = norm_and_gather(layer.input_layernorm, residual)
            residual = residual + group.reduce_scatter(layer.self_attn(hidden, attend, None, None))
            hidden = norm_and_gather(layer.post_attention_layernorm, residual)
            intermediate = layer.mlp.gate_up(hidden)
            residual = residual + group.reduce_scatter(layer.mlp.down_proj(intermediate))
            if index in aux_layers:
                aux_shards.append(residual)
        final = norm_and_gather(decoder.norm, residual)
        aux_states = [group.all_gather(shard, num_tokens) for shard in aux_shards]
        return final, *aux_states


def _shard_heads(shape: LayerShape, group: Group, name: str) -> tuple[slice, slice]:
    """This rank's query heads and KV heads. They need not divide evenly over the ranks.

    With more ranks than KV heads, each KV head is replicated on several ranks, which divide its
    query heads among them.
    """
    heads_per_kv = shape.heads // shape.kv_heads
    if group.size <= shape.kv_heads:
        kv_heads = group.shard_slice(shape.kv_heads)
        return slice(kv_heads.start * heads_per_kv, kv_heads.stop * heads_per_kv), kv_heads

    num_replicas, leftover_ranks = divmod(group.size, shape.kv_heads)
    if leftover_ranks or num_replicas > heads_per_kv:
        raise ForedraftError(
            f"the {shape.kv_heads} KV heads of {name} cannot be split over {group.size} ranks; "
            f"set --tensor-parallel to at most {shape.kv_heads}, or to a multiple of that"
        )
    kv_head, replica = divmod(group.rank, num_replicas)
    own = Group(rank=replica, size=num_replicas).shard_slice(heads_per_kv)
    first_head = kv_head * heads_per_kv
    return slice(first_head + own.start, first_head + own.stop), slice(kv_head, kv_head + 1)


def _length(part: slice) -> int:
    return part.stop - part.start
