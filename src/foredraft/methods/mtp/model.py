"""MTP modules, for training and decoding alike."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from foredraft.core.errors import ForedraftError
from foredraft.kernels.operands import Attend
from foredraft.methods.mtp.config import MtpConfig
from foredraft.nn.layers import DecoderLayer, Linear, RMSNorm, norm_and_join
from foredraft.nn.rope import Rope
from foredraft.targets.config import ModelConfig
from foredraft.targets.hf.borrowed import BorrowedLayer
from foredraft.targets.hf.mtp_model import borrow_layers, shares_final_norm
from foredraft.targets.interface import UnsupportedModel
from foredraft.targets.source import TargetSource


class MtpModule(nn.Module):
    """Projects a token's embedding and the previous hidden state, then runs one decoder layer.

    That layer is our Llama layer, or else borrowed: transformers' own class for the target.
    """

    def __init__(self, config: MtpConfig, block: DecoderLayer | BorrowedLayer) -> None:
        super().__init__()
        width = config.shape.width
        eps = config.shape.eps
        self.enorm = RMSNorm(width, eps)
        self.hnorm = RMSNorm(width, eps)
        self.eh_proj = Linear(2 * width, width)
        self.block = block
        self.norm = RMSNorm(width, eps)

    def forward(
        self, attend: Attend, embeds: Tensor, states: Tensor, positions: Tensor | None = None
    ) -> tuple[Tensor]:
        """`embeds` and `states` [T, H] -> [T, H], which is the head's input and the next step's.

        A borrowed layer does its own RoPE, and so needs the tokens' `positions` [T].
        """
        inputs = self.eh_proj(norm_and_join((embeds, self.enorm), (states, self.hnorm)))
        if isinstance(self.block, BorrowedLayer):
            outputs = self.block(inputs, attend, positions)
        else:
            outputs = self.block(inputs, attend)
        return (self.norm(outputs),)


class Mtp(nn.Module):
    """A drafter's MTP modules.

    The embedding is the target's, and so is the head unless there is a draft vocabulary.
    """

    def __init__(self, config: MtpConfig, target: ModelConfig) -> None:
        super().__init__()
        self.config = config
        modules = [MtpModule(config, block) for block in _make_layers(config, target)]
        self.layers = nn.ModuleList(modules)
        if config.like_layer is not None and shares_final_norm(target):
            modules[0].norm.requires_grad_(False)  # an export could not change it for them alone
        has_head = config.draft_vocabulary < config.vocabulary
        self.lm_head = Linear(config.shape.width, config.draft_vocabulary) if has_head else None

    @property
    def rope(self) -> Rope | None:
        """The RoPE that its `Attend` must apply. None if its layers apply their own."""
        return self.config.rope if self.config.like_layer is None else None


def skeleton(config: MtpConfig, source: TargetSource) -> Mtp:
    """The model on the meta device, with no weights."""
    with refusing_unsupported(source), torch.device("meta"):
        return Mtp(config, source.config)


@contextmanager
def refusing_unsupported(source: TargetSource) -> Iterator[None]:
    """Turn the reason why a target's modules cannot be built or run into the user's error."""
    try:
        yield
    except UnsupportedModel as reason:
        raise ForedraftError(
            f"the MTP modules of {source.spec.name}, of type {source.spec.family}, cannot be run, "
            f"since {reason}; use another method"
        ) from None


def _make_layers(config: MtpConfig, target: ModelConfig) -> Sequence[DecoderLayer | BorrowedLayer]:
    if config.like_layer is None:
        return [DecoderLayer(config.shape, 0) for _ in range(config.modules)]
    layers = borrow_layers(target, config.like_layer, config.modules)
    if target.text.model_type == "exaone_moe" and getattr(target.text, "mtp_layer_types", None):
        for index, layer in enumerate(layers):
            layer.set_window(_exaone_window(target.text, index))
    return layers


def _exaone_window(text_config: Any, index: int) -> int | None:
    """The sliding window of module `index`. EXAONE lists these apart from those of its layers."""
    layer_types = text_config.mtp_layer_types
    if layer_types[index % len(layer_types)] != "sliding_attention":
        return None
    windows = getattr(text_config, "mtp_sliding_windows", None) or [None]
    return windows[index % len(windows)] or text_config.sliding_window
