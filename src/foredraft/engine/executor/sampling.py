"""Choosing a token from every row of an eager pass's logits at once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foredraft.core.sampling import Sampler, noise_keys, within_gap
from foredraft.kernels.step_operands import BatchSampling
from foredraft.kernels.torch_ops import Kernels


class Draw(NamedTuple):
    """What one row of logits is sampled with."""

    sampler: Sampler
    position: int  # of the token to sample, in its request's text


def sample_rows(logits: Tensor, draws: Sequence[Draw], kernels: Kernels) -> list[int]:
    """What `Sampler.sample` gives for each row of `logits` [R, V], in one transfer to the host."""
    if all(draw.sampler.greedy for draw in draws):
        return kernels.argmax(logits)
    num_rows, vocabulary = logits.shape
    samplers = [Sampler() if draw.sampler.greedy else draw.sampler for draw in draws]

    def tensor(values: Sequence[object], dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=logits.device)

    if any(each.min_p for each in samplers):
        logits = within_gap(logits, tensor([[each.logit_gap] for each in samplers], torch.float32))
    sampling = BatchSampling(
        keys=tensor([[noise_keys(each.seed, position)] for each, position in draws], torch.long),
        temperature=tensor([each.temperature for each in samplers], torch.float32),
        top_k=tensor([min(each.top_k or vocabulary, vocabulary) for each in samplers], torch.long),
        top_p=tensor([each.top_p for each in samplers], torch.float32),
        filters=any(each.top_k or each.top_p < 1 for each in samplers),
    )
    # To the kernel, each row is a request whose tree is its root alone.
    depths = logits.new_zeros((num_rows, 1), dtype=torch.long)
    return kernels.sample(logits[:, None], depths, sampling)[:, 0].tolist()
