"""Training that the methods share: how guesses line up with the target, and what they cost.

Step k of scored row t has seen the true tokens up to t+k+1 at most, and guesses token t+k+2. So it
is taught the target's distribution at row t+k+1.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foredraft.core.errors import ForedraftError
from foredraft.methods.training.objective import Objective
from foredraft.nn.batch import Batch
from foredraft.nn.layers import MLP
from foredraft.nn.losses import chunked, compare, tiled_cross_entropy, wants_tiles
from foredraft.nn.weights import checkpoint_tensors
from foredraft.targets.interface import EmbeddingAndHead, TargetSpec


class TrainableDrafterBase:
    max_depth: int | None = None
    pretrained = False

    def __init__(
        self, model: Any, vocabulary: Tensor, target: EmbeddingAndHead, objective: Objective
    ) -> None:
        device = target.kernels.device
        self.model, self.vocabulary = model.to(device), vocabulary.to(device)
        self._target, self._objective, self._compare = target, objective, compare
        self._head = target.head(self.vocabulary)
        self._columns = torch.full((target.spec.vocabulary + 1,), -1, device=device)
        self._columns[self.vocabulary] = torch.arange(len(vocabulary), device=device)

    def unroll(self, model: Any, batch: Batch, steps: int) -> Tensor:
        """The head's input at each step, [steps, own scored rows, H]."""
        raise NotImplementedError

    def steps(self, progress: float) -> int:
        raise NotImplementedError

    def project(self, model: Any, states: Tensor, previous: Tensor) -> Tensor:
        """[K, R, H] -> [K, R, Vd]. `previous` [K, R] is the token before each one guessed."""
        return self._head(states) if model.lm_head is None else model.lm_head(states)

    def head_parameters(self) -> list[Tensor]:
        """The trained ones that `project` reads."""
        head = self.model.lm_head
        return [head.weight] if head is not None and head.weight.requires_grad else []

    def resumed(self) -> Self:
        """For a saved drafter's weights. What it has copied from the target stays frozen."""
        head, table = (getattr(self.model, name, None) for name in ("lm_head", "embed_tokens"))
        same = head is not None and head.weight.shape == self._head.weight.shape
        if head is not None and same and head.weight.allclose(self._head.weight, rtol=2**-7):
            head.requires_grad_(False)
        if table is not None:
            table.requires_grad_(False)
        self.pretrained = True
        return self

    def compile(self) -> None:
        """The parts whose work is the same for any packing. Attention is one fused op already."""
        self._compare = torch.compile(compare, dynamic=True)
        for module in self.model.modules():
            if isinstance(module, MLP):
                module.compile(dynamic=True)

    def logits(self, model: Any, batch: Batch, steps: int, rows: int = 256) -> Iterator[Tensor]:
        """[steps, rows, Vd] at a time: what decoding would compute along the true text."""
        states = self.unroll(model, batch, steps)
        previous = torch.stack([batch.tokens_after(batch.scored, step) for step in range(steps)])
        for chunk in zip(states.split(rows, 1), previous.split(rows, 1), strict=True):
            yield self.project(model, *chunk)

    def columns(self, tokens: Tensor) -> Tensor:
        """Each token's place in the draft vocabulary, or -1."""
        return self._columns[tokens.clamp(max=len(self._columns) - 1)]

    def counts(self, batch: Batch, progress: float) -> Tensor:
        return (batch.offsets > torch.arange(self.steps(progress))[:, None]).sum(1)

    def loss(self, batch: Batch, progress: float, counts: Tensor | None = None) -> Tensor:
        outputs = self.unroll(self.model, batch, self.steps(progress))
        counts = self.counts(batch, progress) if counts is None else counts
        return self._lined_up_loss(batch, outputs, counts)

    @torch.no_grad()
    def replay(self, batch: Batch, depth: int) -> Tensor:
        model = copy.deepcopy(self.model)
        for parameter in model.parameters():
            parameter.copy_(parameter.to(self._target.dtype))
        columns = [logits.argmax(-1) for logits in self.logits(model, batch, depth)]
        return self.vocabulary[torch.cat(columns, dim=1)]

    def _lined_up_loss(
        self, batch: Batch, outputs: Tensor, counts: Tensor, ahead: bool = True
    ) -> Tensor:
        """Without `ahead`, every step guesses the token that the first does."""
        # Line the steps up under the teacher's rows, so that its logits are computed once.
        step, own = torch.arange(len(outputs))[:, None], batch.own_of(batch.scored)
        rows = (own + 1 + step * ahead).unique()
        rows = rows[rows < len(batch)]
        rows = rows[batch.offsets[rows] > 0]
        sources = rows - 1 - step * ahead  # [K, R]: the row that each guess is drafted from
        places = torch.searchsorted(own, sources).clamp(max=len(own) - 1)
        valid = (own[places] == sources) & (batch.offsets[rows] > step)
        weights = valid * self._objective.loss_decay**step / counts[:, None].clamp(min=1)
        states, weights = outputs[step, places], weights.to(outputs.device)
        final, head = batch.features.final[rows].float(), self._head.weight
        if self._shares_head(batch) and wants_tiles(len(head), head.device):
            teacher = final * self._objective.teacher_sharpness
            loss = tiled_cross_entropy(states, teacher, head, weights)
        else:
            loss = self._distil(
                states, batch, rows[None], lambda losses, at, *_: (losses * weights[:, at]).sum()
            )
        return loss + self._feature_loss(states, final, weights)

    def _shares_head(self, batch: Batch) -> bool:
        """Whether the loss is a cross-entropy in which one plain matrix gives all logits."""
        crossed = self._objective.loss == "kl" and batch.logits is None
        return crossed and self._head.plain and not self.head_parameters()

    def _distil(
        self, states: Tensor, batch: Batch, rows: Tensor, total: Callable[..., Tensor]
    ) -> Tensor:
        """`states` [K, R, H] guess the next tokens of `rows`, which may have one plane for all K.

        `total` sums a chunk, given its losses, its slice of R, its states, the log-probabilities,
        the teacher's probabilities and the tokens' columns.
        """
        objective, previous = self._objective, batch.next_tokens[rows - 1].expand(len(states), -1)
        labels = self.columns(batch.next_tokens[rows])

        def loss_of(chunk: Tensor, at: slice) -> Tensor:
            if batch.logits is None:
                teacher = self._head(batch.features.final[rows[:, at]].float())
            else:
                teacher = batch.logits[rows[:, at]].to(chunk.device)[..., self.vocabulary]
            logits = self.project(self.model, chunk, previous[:, at])
            losses, log_probs, wanted = self._compare(
                objective.loss, logits, teacher, objective.teacher_sharpness, labels[:, at]
            )
            return total(losses, at, chunk, log_probs, wanted, labels[:, at])

        return chunked(loss_of, states, self.head_parameters(), len(self.vocabulary))

    def _feature_loss(self, states: Tensor, teacher: Tensor, weights: Tensor) -> Tensor | float:
        if not self._objective.feature_loss or teacher.shape[-1] != states.shape[-1]:
            return 0.0
        scale = (teacher.square().mean(-1, keepdim=True) + 1e-12).rsqrt()
        wanted = (teacher * scale).expand_as(states)
        errors = F.smooth_l1_loss(states * scale, wanted, reduction="none").mean(-1)
        return self._objective.feature_loss * (errors * weights).sum()

    def _borrow_head(self, head: nn.Module | None) -> None:
        """With the target's own rows, frozen, there is no vocabulary matrix to learn."""
        if head is not None:
            head.requires_grad_(False).get_parameter("weight").data = self._head.weight

    def _tensors(self) -> dict[str, Tensor]:
        """The weights to save, in the target's precision. Buffers keep their own."""
        buffers = {buffer.data_ptr() for buffer in self.model.buffers()}
        return {
            name: t.to("cpu", t.dtype if t.data_ptr() in buffers else self._target.dtype, copy=True)
            for name, t in checkpoint_tensors(self.model).items()
        }


@torch.no_grad()
def norm_gain(target: EmbeddingAndHead) -> Tensor:
    """What the final norm multiplies each dimension by, be it `w`, `1 + w` or a LayerNorm's."""
    signs = (-1.0) ** torch.arange(target.spec.end_widths[1], device=target.kernels.device)
    up, down = target.final_norm(torch.stack([signs, -signs])).float()
    return (up - down) / 2 * signs


def require_one_width(spec: TargetSpec, method: str) -> None:
    if set(spec.end_widths) != {spec.shape.width}:
        raise ForedraftError(
            f"the embedding or head of {spec.name} is not as wide as its layers, which {method} "
            "needs; use the default method"
        )
