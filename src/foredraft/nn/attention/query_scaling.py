"""Llama 4's attention temperature, which Mistral's configs call `llama_4_scaling`."""

from typing import NamedTuple

import torch
from torch import Tensor

from foredraft.kernels.operands import Attend, Heads
from foredraft.nn.transfer import upload


class QueryScaling(NamedTuple):
    """A query is multiplied by 1 + beta * log(1 + how many whole original contexts precede it)."""

    original_max_position_embeddings: int
    beta: float


def with_scaled_queries(attend: Attend, scaling: QueryScaling | None, positions: Tensor) -> Attend:
    """`attend` for tokens at `positions` [T], with their queries scaled. They must have no norm."""
    if scaling is None:
        return attend
    contexts = positions // scaling.original_max_position_embeddings
    scales = 1 + scaling.beta * contexts.float().log1p()[:, None]

    def scaled(heads: Heads, qkv: Tensor) -> Tensor:
        queries, keys_and_values = qkv.tensor_split([heads.queries * heads.dim], dim=1)
        queries = (queries * upload(scales, qkv.device)).to(qkv.dtype)
        return attend(heads, torch.cat([queries, keys_and_values], dim=1))

    return scaled
