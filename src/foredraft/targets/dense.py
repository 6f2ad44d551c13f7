"""Our own decoder, for Llama, Mistral, Qwen2 and Qwen3."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from foredraft.core.layout import Layout
from foredraft.core.span import Features
from foredraft.kernels.operands import Attend
from foredraft.kernels.twin import Kernels, Stack
from foredraft.nn import weights
from foredraft.nn.cache import Cache
from foredraft.nn.layers import DecoderLayer, Linear, RMSNorm
from foredraft.nn.weights import Stored
from foredraft.targets.interface import TargetSpec

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


class Decoder(nn.Module):
    def __init__(self, spec: TargetSpec, tied: bool) -> None:
        super().__init__()
        self.embed_tokens = Linear(spec.shape.width, spec.vocabulary)
        self.layers = nn.ModuleList(
            DecoderLayer(spec.shape, layer, window) for layer, window in enumerate(spec.windows)
        )
        self.norm = RMSNorm(spec.shape.width, spec.shape.eps)
        self.lm_head = self.embed_tokens if tied else Linear(spec.shape.width, spec.vocabulary)

    def forward(self, attend: Attend, x: Tensor, taps: tuple[int, ...]) -> tuple[Tensor, ...]:
        """The final state, then each tap."""
        tapped = [x] if 0 in taps else []
        for index, layer in enumerate(self.layers, start=1):
            x = layer(x, attend)
            if index in taps:
                tapped.append(x)
        return self.norm(x), *tapped


class DenseWeights:
    """A target's tensors, checked against its config from the files' headers alone."""

    def __init__(self, spec: TargetSpec) -> None:
        self.stored = {
            name.removeprefix("model."): tensor
            for name, tensor in weights.open_weights(spec.name, "target").items()
            if not name.endswith("rotary_emb.inv_freq")  # old checkpoints cached it
        }
        self.tied = spec.tied and _tie(self.stored)
        with torch.device("meta"):
            weights.check(Decoder(spec, self.tied), self.stored, f"target {spec.name}")
        dtype = self.stored[_EMBEDDING].dtype
        assert dtype
        self.dtype = dtype
        # Signs survive a change of precision, while fine-tuning flips some.
        last = f"layers.{spec.layers - 1}"
        sampled = (_EMBEDDING, f"{last}.self_attn.v_proj.weight", f"{last}.mlp.down_proj.weight")
        signs = [self.stored[name].read(slice(64)).signbit().numpy().tobytes() for name in sampled]
        self.fingerprint = hashlib.sha256(b"".join(signs)).hexdigest()[:16]


def _tie(stored: dict[str, Stored]) -> bool:
    """Keep one copy of a tied matrix. As in transformers, a head that differs stays untied."""
    if _HEAD not in stored:
        return True
    if _EMBEDDING in stored and not torch.equal(stored[_HEAD].read(), stored[_EMBEDDING].read()):
        return False
    stored[_EMBEDDING] = stored.pop(_HEAD)
    return True


class DenseTarget:
    def __init__(
        self, spec: TargetSpec, source: DenseWeights, kernels: Kernels, dtype: torch.dtype
    ) -> None:
        self.spec, self.kernels, self.dtype = spec, kernels, dtype
        self.fingerprint = source.fingerprint
        with torch.device("meta"):
            self._decoder = Decoder(spec, source.tied)
        weights.load(self._decoder, source.stored, kernels, dtype)
        self._cache = Cache(kernels, spec.layers, spec.shape, spec.rope)
        self._stacks: dict[tuple[int, ...], Stack] = {}

    def forward(self, tokens: Sequence[int], layout: Layout, taps: tuple[int, ...]) -> Features:
        if taps not in self._stacks:
            self._stacks[taps] = self.kernels.compile(partial(self._decoder, taps=taps))
        x = self.embed(torch.tensor(tokens))
        final, *tapped = self._stacks[taps](self._cache.attend(layout), x)
        # Copied, because a compiled stack reuses its outputs.
        return Features(torch.cat(tapped, dim=1) if taps else x[:, :0], final.clone())

    def logits(self, final: Tensor) -> Tensor:
        return self._decoder.lm_head(final)

    def commit(self, paths: Iterable[tuple[int, int, Sequence[int]]]) -> None:
        self._cache.commit(paths)

    def reset(self, slot: int) -> None:
        self._cache.reset(slot)

    def embed(self, ids: Tensor) -> Tensor:
        return self._decoder.embed_tokens.rows(ids)

    def head_rows(self, ids: Tensor) -> Tensor:
        return self._decoder.lm_head.rows(ids)

    def final_norm_weight(self) -> Tensor:
        return self._decoder.norm.weight
