"""Our decoder split over a team, as Megatron splits one: tensor and sequence parallelism.

Each member holds some heads and some of each MLP's columns. Between those, it holds a share of the
rows, so the residual stream and its norms are split too. The embedding and head are whole.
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


class Split:
    def __init__(self, shape: LayerShape, group: Group, name: str) -> None:
        """Heads need not divide evenly. With too few KV heads, several members hold each."""
        heads_per_kv, dim = shape.heads // shape.kv_heads, shape.head_dim
        sharing = max(1, group.size // shape.kv_heads)
        if group.size > shape.kv_heads and (group.size % shape.kv_heads or sharing > heads_per_kv):
            raise ForedraftError(
                f"the {shape.kv_heads} KV heads of {name} cannot be split over {group.size} ranks; "
                f"set --tensor-parallel to at most {shape.kv_heads}, or to a multiple of that"
            )
        kv = Group(group.rank // sharing, group.size // sharing).shard_slice(shape.kv_heads)
        within = Group(group.rank % sharing, sharing).shard_slice(
            (kv.stop - kv.start) * heads_per_kv
        )
        first, last = (kv.start * heads_per_kv + edge for edge in (within.start, within.stop))
        mlp = group.shard_slice(shape.mlp_width)
        queries, keys = slice(first * dim, last * dim), slice(kv.start * dim, kv.stop * dim)
        self.group = group
        self.shape = replace(
            shape, heads=last - first, kv_heads=kv.stop - kv.start, mlp_width=mlp.stop - mlp.start
        )
        self._outputs = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self._outputs |= {"gate_proj": mlp, "up_proj": mlp}
        self._inputs = {"o_proj": queries, "down_proj": mlp}

    def part(self, key: str, stored: Stored) -> Stored:
        *_, layer, kind = key.split(".")
        if layer in self._outputs:
            return stored.derived(lambda whole: whole[self._outputs[layer]])
        if layer not in self._inputs:
            return stored
        if kind == "weight":
            return stored.derived(lambda whole: whole[:, self._inputs[layer]].contiguous())
        return (
            stored if self.group.is_first_rank else stored.derived(torch.zeros_like)
        )  # added only once

    def run(
        self, decoder: Any, attend: Attend, x: Tensor, aux_layers: tuple[int, ...]
    ) -> tuple[Tensor, ...]:
        """What the whole decoder's forward gives, on every member."""
        group, total = self.group, len(x)
        x = x[group.shard_slice(total)]
        tapped = [x] if 0 in aux_layers else []

        def normed(norm: torch.nn.Module) -> Tensor:
            return group.all_gather(norm(x) if len(x) else x, total)

        for index, layer in enumerate(decoder.layers, start=1):
            attended = layer.self_attn(normed(layer.input_layernorm), attend, None, None)
            x = x + group.reduce_scatter(attended)
            inner = layer.mlp.gate_up(normed(layer.post_attention_layernorm))
            x = x + group.reduce_scatter(layer.mlp.down_proj(inner))
            if index in aux_layers:
                tapped.append(x)
        return normed(decoder.norm), *(group.all_gather(t, total) for t in tapped)
