"""Images for Qwen3.5 on the native tier: transformers' vision tower, and M-RoPE."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.core.layout import Layout
from foredraft.kernels.operands import Attend, Heads, Norm
from foredraft.kernels.torch_attention import split_heads
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.nn.weights import Stored
from foredraft.targets.config import ModelConfig
from foredraft.targets.hf.from_gguf import assign_weights, compute_buffers
from foredraft.targets.hf.loading import compute_part_in_fp32, key_renamer
from foredraft.targets.interface import Media

_TOWER_PREFIX = "model.visual."


class VisionTower:
    """An HF model that has only its vision tower's weights. The probe's has checked them."""

    def __init__(self, config: ModelConfig, stored: Mapping[str, Stored], kernels: Kernels) -> None:
        skeleton = config.skeleton()
        rename = key_renamer(skeleton)
        wanted = {name for name in skeleton.state_dict() if name.startswith(_TOWER_PREFIX)}
        tensors = {rename(key): tensor for key, tensor in stored.items() if rename(key) in wanted}
        compute_buffers(skeleton, kernels.device)
        assign_weights(skeleton, tensors, kernels)
        if kernels.device.type == "cpu":
            compute_part_in_fp32(skeleton.model.visual, kernels)
        self._name = config.name
        self._model = skeleton.model
        self._kernels = kernels

    def encode(
        self, tokens: Sequence[int], embeddings: Tensor, media: Media
    ) -> tuple[Tensor, Tensor, int]:
        """Put a prompt's images in place of its placeholders' `embeddings` [T, H].

        Returns the new embeddings, each token's row of a RoPE table, and what to add to a later
        token's index to get its position.
        """
        model = self._model
        device = self._kernels.device
        ids = torch.tensor([tokens])
        grids = media["image_grid_thw"]
        pixels = self._kernels.place(media["pixel_values"])
        features = model.get_image_features(pixels, grids.to(device), return_dict=True)
        images = torch.cat(features.pooler_output).to(embeddings)
        is_placeholder = ids[0] == model.config.image_token_id
        if int(is_placeholder.sum()) != len(images):
            raise ForedraftError(
                f"a prompt's text has the token that {self._name} keeps for images; remove it"
            )
        embeddings = embeddings.masked_scatter(is_placeholder[:, None].to(device), images)

        token_types = media["mm_token_type_ids"]
        positions, delta = model.get_rope_index(ids, token_types, image_grid_thw=grids)
        cos, sin = model.language_model.rotary_emb(embeddings.float(), positions.to(device))
        half = cos.shape[2] // 2  # transformers repeats each angle
        return embeddings, torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1), int(delta)


def attend_at_angles(
    kernels: Kernels, cache: PagedKVCache, layout: Layout, angles: Tensor
) -> Attend:
    """Attention that rotates each token by its row of `angles`, whatever its place in the text."""
    pages = cache.pages((token.slot, token.branch[-1] + 1) for token in layout)
    attend_unrotated = kernels.attend(replace(pages, rope=pages.rope[:, :0]), layout)
    angles = angles.to(kernels.device)

    def normed(x: Tensor, norm: Norm | None) -> Tensor:
        # By the kernels, so that a request gets the same bits beside one with images as alone.
        assert norm
        return kernels.norm([(x.reshape(-1, len(norm.weight)), norm)]).view(x.shape)

    def attend(heads: Heads, qkv: Tensor) -> Tensor:
        kv_width = heads.kv * heads.dim
        q, k, v = qkv.split([heads.queries * heads.dim, kv_width, kv_width], dim=1)
        qkv = torch.cat([normed(q, heads.q_norm), normed(k, heads.k_norm), v], dim=1)
        heads = heads._replace(q_norm=None, k_norm=None)
        rotated = torch.cat(split_heads(heads, qkv, angles), dim=1)
        return attend_unrotated(heads, rotated.flatten(1))

    return attend
