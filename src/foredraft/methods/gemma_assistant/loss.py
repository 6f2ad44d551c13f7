"""Fine-tuning Gemma 4's assistant, unrolled on its own states as in decoding."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.kernels.operands import Heads
from foredraft.methods.gemma_assistant import formats
from foredraft.methods.gemma_assistant.model import Assistant, ClusteredHead
from foredraft.methods.gemma_assistant.target_keys import TargetKeys
from foredraft.methods.training.objective import Unrolling
from foredraft.methods.training.trainable import TrainableDrafterBase
from foredraft.nn.attention.unrolled import attend_in_chunks, rotated, whole_context
from foredraft.nn.batch import Batch
from foredraft.nn.transfer import take, upload
from foredraft.targets.interface import EmbeddingAndHead


class TrainableAssistant(TrainableDrafterBase):
    """An assistant under training. Its head's rows stay frozen, as they are most of its weights."""

    _objective: Unrolling

    def __init__(
        self,
        model: Assistant,
        target_keys: Sequence[TargetKeys],
        config_json: Mapping[str, Any],
        target: EmbeddingAndHead,
        objective: Unrolling,
    ) -> None:
        """`target_keys` has one for each of the model's readings."""
        super().__init__(model, torch.arange(model.config.vocabulary), target, objective)
        self.pretrained = True
        self._target_keys = target_keys
        self._config_json = config_json
        model.lm_head.weight.requires_grad_(False)

    def steps(self, progress: float) -> int:
        return self._objective.steps(progress)

    def unroll(self, model: Assistant, batch: Batch, steps: int) -> Tensor:
        scored = batch.own_of(batch.scored)
        root_positions = batch.positions[scored] + 1
        layer_inputs = batch.features.aux_states[batch.own].float().chunk(len(self._target_keys), 1)
        contexts = [
            whole_context(batch, *keys_of(inputs, batch.positions[batch.own]))
            for keys_of, inputs in zip(self._target_keys, layer_inputs, strict=True)
        ]

        def attend(heads: Heads, queries: Tensor) -> Tensor:
            def mask(positions: Tensor, context_positions: Tensor) -> Tensor:
                distances = positions[:, None] - context_positions
                return (distances >= 0) & (distances < (heads.window or torch.inf))

            q, _, _ = rotated(
                heads, queries, model.config.readings[heads.layer].rope, root_positions
            )
            keys, values = contexts[heads.layer]
            context = (keys.to(q.dtype), values.to(q.dtype))
            return attend_in_chunks(heads, batch, scored, q, [context], mask)

        states = take(batch.features.final, scored).float()
        head_inputs = []
        for step in range(steps):
            embeds = self._target.embed(batch.tokens_after(scored, step)).float()
            states, head_input = model(attend, embeds, states)
            head_inputs.append(head_input)
        return torch.stack(head_inputs)

    def project(self, model: Assistant, states: Tensor, previous: Tensor) -> Tensor:
        logits = model.lm_head(states)
        if not isinstance(model.lm_head, ClusteredHead):
            return logits
        tokens = model.lm_head.shortlist(states)
        return torch.full_like(logits, -torch.inf).scatter(-1, tokens, logits.gather(-1, tokens))

    def loss(self, batch: Batch, progress: float, counts: Tensor | None = None) -> Tensor:
        outputs = self.unroll(self.model, batch, self.steps(progress))
        if counts is None:
            counts = self.counts(batch, progress)
        loss = self._lined_up_loss(batch, outputs, counts)
        if isinstance(self.model.lm_head, ClusteredHead):
            loss = loss + self._cluster_loss(self.model.lm_head, batch, outputs.detach(), counts)
        return loss

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        head = self.model.lm_head
        clusters = head.clusters if isinstance(head, ClusteredHead) else None
        return formats.write(self._config_json, self._tensors(), clusters)

    def _cluster_loss(
        self, head: ClusteredHead, batch: Batch, states: Tensor, counts: Tensor
    ) -> Tensor:
        """Teaches the centroids the true token's cluster, so that they keep up with the states."""
        scored = batch.own_of(batch.scored)
        teacher_rows, valid = batch.teachers(scored, len(states))
        valid &= batch.mask[scored]  # a rank with no scored position runs a stand-in
        decay = self._objective.loss_decay ** torch.arange(len(states))
        weights = upload(valid * (decay / counts.clamp(min=1))[:, None], states.device)
        cluster_of = head.clusters.flatten().argsort() // head.clusters.shape[1]  # by token
        labels = cluster_of[take(batch.next_tokens, teacher_rows).clamp(max=len(cluster_of) - 1)]
        logits = head.centroids(states).float()
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return (losses * weights.flatten()).sum()

    def _distilled_logits(self, states: Tensor, previous: Tensor) -> Tensor:
        return self.model.lm_head(states)

    def _shares_head(self, batch: Batch) -> bool:
        return False

    def _feature_loss(self, states: Tensor, teacher: Tensor, weights: Tensor) -> float:
        return 0.0  # its head is not the target's, so neither are the head's inputs
