"""`Sampler` for a whole batch of trees in fixed shapes, in plain PyTorch."""

import torch
from torch import Tensor

from foredraft.core.sampling import MIN_TEMPERATURE, keyed_noise
from foredraft.kernels.step_operands import BatchSampling


def sample(logits: Tensor, depths: Tensor, sampling: BatchSampling) -> Tensor:
    logits = logits.float()
    if sampling.filters:
        logits = _apply_top_k_top_p(logits, sampling)
    ids = torch.arange(logits.shape[2], dtype=torch.int32, device=logits.device)
    keys = sampling.keys.gather(1, depths[:, :, None].expand(-1, -1, 2))
    return _add_noise(logits, keys, ids, sampling).argmax(2)


def perturb(logits: Tensor, depth: int, ids: Tensor, sampling: BatchSampling) -> Tensor:
    return _add_noise(logits.float(), sampling.keys[:, depth, None], ids, sampling)


def _add_noise(logits: Tensor, keys: Tensor, ids: Tensor, sampling: BatchSampling) -> Tensor:
    """For logits [B, N, ids], with noise keys [B, N or 1, 2]."""
    noise = keyed_noise(keys[..., :1].int(), keys[..., 1:].int(), ids)
    noisy = _apply_temperature(logits, sampling) + noise
    return torch.where(sampling.temperature[:, None, None] > 0, noisy, logits)


def _apply_temperature(logits: Tensor, sampling: BatchSampling) -> Tensor:
    # Shifting first keeps a tiny temperature from overflowing.
    shifted = logits - logits.amax(2, keepdim=True)
    return shifted / sampling.temperature[:, None, None].clamp(min=MIN_TEMPERATURE)


def _apply_top_k_top_p(logits: Tensor, sampling: BatchSampling) -> Tensor:
    """Logits [B, N, V], with -inf for the tokens that top-k and then top-p leave out."""
    ranked = logits.sort(descending=True).values
    kth_index = (sampling.top_k - 1)[:, None, None].expand(-1, ranked.shape[1], 1)
    kth_logit = ranked.gather(2, kth_index)
    probs = _apply_temperature(ranked, sampling).masked_fill(ranked < kth_logit, -torch.inf)
    probs = probs.softmax(2)
    top_p = sampling.top_p[:, None, None]
    in_nucleus = (probs.cumsum(2) - probs < top_p) | (top_p >= 1)
    kept = (ranked >= kth_logit) & in_nucleus
    least_kept = ranked.masked_fill(~kept, torch.inf).amin(2, keepdim=True)
    return logits.masked_fill(logits < least_kept, -torch.inf)
