"""The DFlash model, for training and decoding alike."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from foredraft.kernels.operands import Attend
from foredraft.methods.dflash.config import DFlashConfig
from foredraft.nn.attention.batched import BatchedAttend, Inputs
from foredraft.nn.layers import Attention, DecoderLayer, Linear, RMSNorm
from foredraft.targets.interface import LogitScaling


class MarkovHead(nn.Module):
    """DSpark's low-rank bigram term: it adds `markov_w2(markov_w1[previous token])` to logits."""

    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        self.markov_w1 = Linear(config.markov_rank, config.vocabulary)  # used as an embedding
        self.markov_w2 = Linear(config.markov_rank, config.draft_vocabulary)


class ConfidenceHead(nn.Module):
    """DSpark's estimate of whether a draft token will be accepted."""

    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        self.proj = Linear(config.shape.width + config.markov_rank, 1, bias=True)


class DFlash(nn.Module):
    """Decoder layers that run over a block, and whose context is the target's aux hidden states.

    The embedding, and a head for the whole vocabulary, are the target's unless the files have them.
    """

    only_kernel_ops = True  # whether `kernels.compile` can record its forward

    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        self.config = config
        width = config.shape.width
        self.fc = Linear(len(config.taps) * width, width)
        self.hidden_norm = RMSNorm(width, config.shape.eps)
        self.layers = nn.ModuleList(map(self._make_layer, range(len(config.windows))))
        for attention in self._attentions():
            is_causal = attention.heads.layer in config.causal
            attention.heads = attention.heads._replace(causal=is_causal)
        self.norm = RMSNorm(width, config.shape.eps)
        self.embed_tokens = Linear(width, config.vocabulary) if config.own_embedding else None
        has_head = config.own_head or config.draft_vocabulary < config.vocabulary
        self.lm_head = Linear(width, config.draft_vocabulary) if has_head else None
        self.markov_head = MarkovHead(config) if config.markov_rank else None
        self.confidence_head = ConfidenceHead(config) if config.confidence else None

    def write_context(self, attend: Attend, aux_states: Tensor) -> tuple[Tensor, ...]:
        """Store in every layer the keys and values of `aux_states` [T, aux layers * H].

        It returns an empty tuple because `kernels.compile` takes functions that return tuples.
        """
        context = self.fc(aux_states)
        for attention in self._attentions():
            # Only the write matters, and a window of one makes the rest almost free.
            attend(attention.heads._replace(window=1), attention.qkv(context, self.hidden_norm))
        return ()

    def embed_blocks(self, anchors: Tensor, target_embed: Callable[[Tensor], Tensor]) -> Tensor:
        """[blocks] -> [blocks * block, H]: each anchor, followed by mask tokens."""
        config = self.config
        masks = anchors.new_full((anchors.shape[0], config.block - 1), config.mask_token)
        tokens = torch.cat([anchors[:, None], masks], dim=1).flatten()
        embed = target_embed if self.embed_tokens is None else self.embed_tokens.rows
        embeds = embed(tokens)
        if config.embedding_scale != 1:
            embeds = embeds * config.embedding_scale
        return embeds

    def forward(self, attend: Attend, embeds: Tensor) -> tuple[Tensor]:
        """[blocks * block, H] -> the head's input, of the same shape."""
        states = embeds
        for layer in self.layers:
            states = layer(states, attend)
        return (self.norm(states),)

    def draft_states(self, states: Tensor) -> Tensor:
        """[blocks * block, H] -> [blocks, depth, H]: the positions that draft a token."""
        return states.unflatten(0, (-1, self.config.block))[:, -self.config.depth :]

    def position_terms(
        self, logits: Tensor, states: Tensor, scaling: LogitScaling
    ) -> tuple[Tensor, ...]:
        """All that `logits_after` needs of N positions, whichever tokens come before them.

        `logits` [N, Vd] are the head's, for `states` [N, H]. `scaling` is what they have
        been through, as those of the target's head may have.
        """
        return (logits,)

    def logits_after(self, terms: tuple[Tensor, ...], previous: Tensor) -> Tensor:
        """[N, Vd]: the logits of positions with these terms, given the `previous` tokens [N]."""
        (logits,) = terms
        if self.markov_head is None:
            return logits
        return self.markov_head.markov_w2(self._markov_embed(previous), residual=logits)

    @property
    def has_confidence(self) -> bool:
        return self.confidence_head is not None

    def confidence_inputs(
        self, logits: Tensor, states: Tensor, terms: tuple[Tensor, ...]
    ) -> Tensor:
        """What `confidence` reads of N positions, from `position_terms`' inputs and result."""
        return states

    def confidence(self, states: Tensor, previous: Tensor) -> Tensor:
        """[N]: the log-odds that the token drafted from `states` [N, H] is accepted."""
        assert self.confidence_head is not None
        if self.markov_head is not None:
            states = torch.cat([states, self._markov_embed(previous)], dim=1)
        return self.confidence_head.proj(states)[:, 0]

    def batched(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Logits [B, depth, Vd] and states [B, depth, H] of the block after each padded text.

        The model must have its own embedding and head. The likeliest token at one depth is taken
        as the previous token of the next.
        """
        assert self.lm_head is not None and self.embed_tokens is not None
        if inputs.embeds is not None or inputs.drafted is not None:
            raise ValueError("DFlash takes only input_ids and the target's hidden states")
        attend = BatchedAttend(self.config.rope, inputs.real)
        self.write_context(attend, inputs.aux_states.flatten(0, 1))

        # The anchor is the last token that is not padding, where the running count first peaks.
        last_indices = inputs.real.long().cumsum(1).argmax(1, keepdim=True)
        anchors = inputs.ids.gather(1, last_indices)[:, 0]
        attend.start_block(self.config.block)
        (block_states,) = self(attend, self.embed_blocks(anchors, self.embed_tokens.rows))
        states = self.draft_states(block_states)

        previous = anchors
        logits_by_depth = []
        for depth_states in states.unbind(1):
            terms = self.position_terms(self.lm_head(depth_states), depth_states, LogitScaling())
            logits = self.logits_after(terms, previous)
            logits_by_depth.append(logits)
            previous = inputs.vocabulary[logits.argmax(-1)]
        return torch.stack(logits_by_depth, dim=1), states

    def _make_layer(self, layer: int) -> DecoderLayer:
        return DecoderLayer(self.config.shape, layer, self.config.windows[layer])

    def _attentions(self) -> list[Attention]:
        return [module for module in self.layers.modules() if isinstance(module, Attention)]

    def _markov_embed(self, tokens: Tensor) -> Tensor:
        assert self.markov_head is not None
        return self.markov_head.markov_w1.rows(tokens.clamp(max=self.config.vocabulary - 1))
