"""The DFlash network, for training and decoding alike."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from foredraft.kernels.operands import Attend
from foredraft.methods.dflash.config import DFlashConfig
from foredraft.nn.attention.batched import BatchedAttend, Inputs
from foredraft.nn.layers import Attention, DecoderLayer, Linear, RMSNorm


class MarkovHead(nn.Module):
    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        self.markov_w1 = Linear(config.markov_rank, config.vocabulary)  # used as an embedding
        self.markov_w2 = Linear(config.markov_rank, config.draft_vocabulary)


class ConfidenceHead(nn.Module):
    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        self.proj = Linear(config.shape.width + config.markov_rank, 1, bias=True)


class DFlash(nn.Module):
    """The embedding and a whole vocabulary's head are the target's, unless the files have them."""

    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        self.config, width, eps = config, config.shape.width, config.shape.eps
        self.fc = Linear(len(config.taps) * width, width)
        self.hidden_norm = RMSNorm(width, eps)
        self.layers = nn.ModuleList(
            DecoderLayer(config.shape, layer, window) for layer, window in enumerate(config.windows)
        )
        for attention in self._attentions():
            attention.heads = attention.heads._replace(
                causal=attention.heads.layer in config.causal
            )
        self.norm = RMSNorm(width, eps)
        self.embed_tokens = Linear(width, config.vocabulary) if config.own_embedding else None
        own = config.own_head or config.draft_vocabulary < config.vocabulary
        self.lm_head = Linear(width, config.draft_vocabulary) if own else None
        self.markov_head = MarkovHead(config) if config.markov_rank else None
        self.confidence_head = ConfidenceHead(config) if config.confidence else None

    def remember(self, attend: Attend, aux_states: Tensor) -> tuple[Tensor, ...]:
        """Give each layer the keys and values of these rows of context."""
        context = self.fc(aux_states)
        for attention in self._attentions():
            # Only the write matters, and a window of one makes the rest almost free.
            attend(attention.heads._replace(window=1), attention.qkv(context, self.hidden_norm))
        return ()

    def forward(self, attend: Attend, embeds: Tensor) -> tuple[Tensor]:
        """The head's input for each slot of each block, laid end to end."""
        for layer in self.layers:
            embeds = layer(embeds, attend)
        return (self.norm(embeds),)

    def embedding(self, targets: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return targets if self.embed_tokens is None else self.embed_tokens.rows

    def blocks(self, anchors: Tensor, targets: Callable[[Tensor], Tensor]) -> Tensor:
        """The embeddings of each anchor's block, laid end to end."""
        masks = anchors.new_full((anchors.shape[0], self.config.block - 1), self.config.mask_token)
        embeds = self.embedding(targets)(torch.cat([anchors[:, None], masks], dim=1).flatten())
        return embeds if self.config.embedding_scale == 1 else embeds * self.config.embedding_scale

    def batched(self, given: Inputs) -> tuple[Tensor, Tensor]:
        """Logits [B, depth, Vd] and states for the block after each text.

        It needs its own ends. A Markov head goes on from each slot's best guess.
        """
        assert self.lm_head is not None and self.embed_tokens is not None
        if given.embeds is not None or given.drafted is not None:
            raise ValueError("DFlash takes only input_ids and the target's hidden states")
        ids, aux_states, real, vocabulary = (
            given.ids,
            given.aux_states,
            given.real,
            given.vocabulary,
        )
        attend = BatchedAttend(self.config.rope, real)
        self.remember(attend, aux_states.flatten(0, 1))
        attend.start_block(self.config.block)
        previous = ids.gather(1, real.long().cumsum(1).argmax(1, keepdim=True))[:, 0]
        states = self.guessing(self(attend, self.blocks(previous, self.embed_tokens.rows))[0])
        slots = []
        for logits in self.lm_head(states).unbind(1):
            slots.append(self.following(logits, previous))
            previous = vocabulary[slots[-1].argmax(-1)]
        return torch.stack(slots, dim=1), states

    def guessing(self, states: Tensor) -> Tensor:
        """[blocks * block, H] -> [blocks, depth, H]"""
        return states.unflatten(0, (-1, self.config.block))[:, -self.config.depth :]

    def following(self, logits: Tensor, previous: Tensor) -> Tensor:
        """`logits` [R, Vd], corrected for the token [R] before each."""
        head = self.markov_head
        return logits if head is None else head.markov_w2(self._before(previous), residual=logits)

    def confidence(self, states: Tensor, previous: Tensor) -> Tensor:
        """[R]: the log-odds that a guess is accepted."""
        assert self.confidence_head is not None
        if self.markov_head is not None:
            states = torch.cat([states, self._before(previous)], dim=1)
        return self.confidence_head.proj(states)[:, 0]

    def _attentions(self) -> list[Attention]:
        return [module for module in self.layers.modules() if isinstance(module, Attention)]

    def _before(self, previous: Tensor) -> Tensor:
        assert self.markov_head is not None
        return self.markov_head.markov_w1.rows(previous.clamp(max=self.config.vocabulary - 1))
