"""MTP modules, for training and decoding alike."""

from torch import Tensor, nn

from foredraft.kernels.operands import Attend
from foredraft.methods.mtp.config import MtpConfig
from foredraft.nn.layers import DecoderLayer, Linear, RMSNorm, norm_and_join
from foredraft.nn.rope import Rope
from foredraft.targets.config import ModelConfig
from foredraft.targets.hf.borrowed import BorrowedLayer


class MtpModule(nn.Module):
    def __init__(self, config: MtpConfig, target: ModelConfig, index: int) -> None:
        super().__init__()
        width, eps, like = config.shape.width, config.shape.eps, config.like_layer
        self.enorm, self.hnorm = RMSNorm(width, eps), RMSNorm(width, eps)
        self.eh_proj = Linear(2 * width, width)
        self.block = DecoderLayer(config.shape, 0) if like is None else BorrowedLayer(target, like)
        self.norm = RMSNorm(width, eps)
        kinds = getattr(target.text, "mtp_layer_types", None)
        if (
            isinstance(self.block, BorrowedLayer)
            and kinds
            and target.text.model_type == "exaone_moe"
        ):
            windows = getattr(target.text, "mtp_sliding_windows", None) or [None]
            window = windows[index % len(windows)] or target.text.sliding_window
            slides = kinds[index % len(kinds)] == "sliding_attention"
            self.block.set_window(window if slides else None)

    def forward(
        self, attend: Attend, embeds: Tensor, state: Tensor, positions: Tensor | None = None
    ) -> tuple[Tensor]:
        """The state that is both the head's input and the next step's.

        A borrowed layer does its own RoPE, and so needs the rows' `positions`.
        """
        x = self.eh_proj(norm_and_join((embeds, self.enorm), (state, self.hnorm)))
        borrowed = isinstance(self.block, BorrowedLayer)
        return (self.norm(self.block(x, attend, positions) if borrowed else self.block(x, attend)),)


class Mtp(nn.Module):
    """The embedding is the target's, and so is the head unless the vocabulary is reduced."""

    def __init__(self, config: MtpConfig, target: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(MtpModule(config, target, n) for n in range(config.modules))
        reduced = config.draft_vocabulary < config.vocabulary
        self.lm_head = Linear(config.shape.width, config.draft_vocabulary) if reduced else None

    @property
    def rope(self) -> Rope | None:
        """What its `Attend` must apply."""
        return self.config.rope if self.config.like_layer is None else None
