"""Sampling whose randomness depends only on the seed, the position and the token id.

The target's sample is the argmax of its logits plus Gumbel noise. Since no generator state is
carried along, a seed gives the same text with any drafter, tree or batch, and a drafter can rank
its tokens under the very noise that the target will use.
"""

import hashlib
import math
from dataclasses import dataclass

import torch
from torch import Tensor

MIN_TEMPERATURE = 1e-30  # a smaller one may be 0 in fp32


def derive_seed(seed: int, index: int) -> int:
    """An independent 64-bit seed for each index."""
    return int.from_bytes(hashlib.blake2b(f"{seed}/{index}".encode(), digest_size=8).digest())


def _scramble(bits: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, in place. The masks make int32's shifts logical."""
    bits ^= (bits >> 16) & 0xFFFF
    bits *= 0x85EBCA6B - 2**32
    bits ^= (bits >> 13) & 0x7FFFF
    bits *= 0xC2B2AE35 - 2**32
    bits ^= (bits >> 16) & 0xFFFF
    return bits


def noise_keys(seed: int, position: int) -> tuple[int, int]:
    """The two int32 keys of the noise for the token at `position`."""
    first, second = divmod(derive_seed(seed, position), 2**32)
    return first - 2**31, second - 2**31


def keyed_noise(first: int | Tensor, second: int | Tensor, ids: Tensor) -> Tensor:
    """Standard Gumbel noise for each of the int32 token `ids`, under the two `noise_keys`."""
    bits = _scramble(ids ^ first)
    bits = _scramble(bits.add_(second)) & 0x7FFFFFFF
    # The winning noise comes from draws near 0, where floats are dense enough for all 31 bits.
    uniform = bits.float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    # -log(-log(1 - uniform)), in place
    return uniform.neg_().log1p_().neg_().log_().neg_()


def within_gap(logits: Tensor, gap: float | Tensor) -> Tensor:
    """Min-p for logits [..., V]: a copy without the tokens that are over `gap` below the best."""
    floor = logits.amax(-1, keepdim=True).float() - gap
    return logits.masked_fill(logits < floor, -torch.inf)


class SamplingOps:
    """The ops that sampling needs, in PyTorch. A device's kernels may override them."""

    def noise(self, first: int, second: int, ids: Tensor) -> Tensor:
        return keyed_noise(first, second, ids)

    def argmax(self, logits: Tensor) -> list[int]:
        return logits.argmax(-1).tolist()


_TORCH_OPS = SamplingOps()


@dataclass(frozen=True)
class Sampler:
    """One request's sampling parameters. It has no state, so any position can be sampled."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int = 0
    min_p: float = 0.0

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    @property
    def filters(self) -> bool:
        """Whether a token's chance depends on the other tokens that are allowed."""
        return not self.greedy and bool(self.top_k or self.top_p < 1 or self.min_p)

    @property
    def logit_gap(self) -> float:
        """How far below the best logit `min_p` lets a token's be."""
        if self.greedy or not self.min_p:
            return math.inf
        return -self.temperature * math.log(self.min_p)

    def perturb(
        self,
        logits: Tensor,
        position: int,
        ids: Tensor | None = None,
        ops: SamplingOps = _TORCH_OPS,
    ) -> Tensor:
        """Logits [V] over the temperature, plus the noise for `position`; as they are, if greedy.

        No filter is applied. `ids` names each logit's token in a draft vocabulary.
        """
        if self.greedy:
            return logits
        if ids is None:
            ids = torch.arange(len(logits), dtype=torch.int32, device=logits.device)
        first_key, second_key = noise_keys(self.seed, position)
        return self._scale(logits).add_(ops.noise(first_key, second_key, ids))

    def sample(self, logits: Tensor, position: int, ops: SamplingOps = _TORCH_OPS) -> int:
        """The token at `position`, from logits [V]: temperature, min-p, top-k, then top-p."""
        if self.logit_gap < math.inf:
            logits = within_gap(logits, self.logit_gap)
        if 0 < self.top_k < len(logits):
            kth_logit = logits.topk(self.top_k).values[-1]
            logits = logits.masked_fill(logits < kth_logit, -torch.inf)
        scores = self.perturb(logits, position, ops=ops)
        (token,) = ops.argmax(scores[None])
        if self.greedy or self.top_p >= 1:
            return token
        # Sorting a vocabulary costs more than a drafting step. Test the winner instead: if it is
        # outside the nucleus, so is every less likely token, and the best of the rest is next.
        probs = self._scale(logits).softmax(-1)
        likelier = logits > logits[token]
        while (probs * likelier).sum() >= self.top_p:
            scores.masked_fill_(~likelier, -torch.inf)
            (token,) = ops.argmax(scores[None])
            likelier = logits > logits[token]
        return token

    def _scale(self, logits: Tensor) -> Tensor:
        # Shifting first keeps a tiny temperature from overflowing.
        logits = logits.float()
        return (logits - logits.max()) / max(self.temperature, MIN_TEMPERATURE)
