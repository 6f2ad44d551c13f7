"""The base of every trainable drafter: it aligns draft steps with the target, and scores them.

Step k from scored position t has seen the true tokens up to t+k+1 at most, and predicts token
t+k+2. So its label is the target's distribution at position t+k+1, its teacher position.

A position is an index into the packed batch. Under context parallelism each rank runs only its
own positions, `batch.own`.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foredraft.core.errors import ForedraftError
from foredraft.kernels.torch_losses import Distillation, TokenLosses, token_losses
from foredraft.methods.training.objective import Objective
from foredraft.nn.batch import Batch
from foredraft.nn.layers import MLP
from foredraft.nn.losses import chunked, tiled_cross_entropy, wants_tiles
from foredraft.nn.transfer import take, upload
from foredraft.nn.weights import checkpoint_tensors
from foredraft.targets.interface import EmbeddingAndHead, TargetSpec

# The relative spacing of bfloat16 values. A saved copy of the target's weights is this close.
_BFLOAT16_RTOL = 2**-7


class TrainableDrafterBase:
    """Implements `TrainableDrafter` for a subclass that defines `unroll`, `steps` and `export`.

    The model has an `lm_head`, which is None if it uses the target's. `vocabulary` [Vd] is the
    target's token id for each row of that head.
    """

    max_depth: int | None = None
    pretrained = False

    def __init__(
        self, model: Any, vocabulary: Tensor, target: EmbeddingAndHead, objective: Objective
    ) -> None:
        device = target.kernels.device
        self.model = model.to(device)
        self.vocabulary = vocabulary.to(device)
        self._target = target
        self._objective = objective
        self._token_losses: Callable[..., TokenLosses] = target.kernels.token_losses
        self._head = target.head(self.vocabulary)  # the target's, cut to the draft vocabulary
        # [V + 1]: the table behind `columns`. Its last entry serves all ids past the vocabulary.
        self._columns = torch.full((target.spec.vocabulary + 1,), -1, device=device)
        self._columns[self.vocabulary] = torch.arange(len(vocabulary), device=device)

    def unroll(self, model: Any, batch: Batch, steps: int) -> Tensor:
        """Draft from each of this rank's scored positions, along the true text.

        Returns the head's input at each step, [steps, positions, H].
        """
        raise NotImplementedError

    def steps(self, progress: float) -> int:
        """How many draft steps are trained once this share of the run is done."""
        raise NotImplementedError

    def project(self, model: Any, states: Tensor, previous: Tensor) -> Tensor:
        """Apply the head to `states` [K, T, H], for logits [K, T, Vd].

        `previous` [K, T] is the token before each predicted one, for heads that read it.
        """
        if model.lm_head is None:
            return self._head(states)
        return model.lm_head(states)

    def head_parameters(self) -> list[Tensor]:
        """The trained parameters that `project` reads."""
        head = self.model.lm_head
        if head is None or not head.weight.requires_grad:
            return []
        return [head.weight]

    def resumed(self) -> Self:
        """Prepare to train a saved drafter further. What it copied from the target stays frozen."""
        head = getattr(self.model, "lm_head", None)
        if head is not None and self._is_target_head(head.weight):
            head.requires_grad_(False)
        embedding = getattr(self.model, "embed_tokens", None)
        if embedding is not None:
            embedding.requires_grad_(False)
        self.pretrained = True
        return self

    def compile(self) -> None:
        """Compile the loss and the MLPs, whose work does not depend on how a batch is packed.

        Attention is one fused op already, and so is the loss on the Triton kernels.
        """
        if not self._target.kernels.fused:
            self._token_losses = torch.compile(token_losses, dynamic=True)
        for module in self.model.modules():
            if isinstance(module, MLP):
                module.compile(dynamic=True)

    def logits(self, model: Any, batch: Batch, steps: int, rows: int = 256) -> Iterator[Tensor]:
        """The logits that decoding would compute along the true text, from each scored position.

        They come in chunks of [steps, rows, Vd], since all of them at once may not fit in memory.
        """
        states = self.unroll(model, batch, steps)
        previous = torch.stack([batch.tokens_after(batch.scored, step) for step in range(steps)])
        chunks = zip(states.split(rows, dim=1), previous.split(rows, dim=1), strict=True)
        for chunk_states, chunk_previous in chunks:
            yield self.project(model, chunk_states, chunk_previous)

    def columns(self, tokens: Tensor) -> Tensor:
        """Each token's index in the draft vocabulary, or -1 if it is not in it."""
        return self._columns[tokens.clamp(max=len(self._columns) - 1)]

    def counts(self, batch: Batch, progress: float) -> Tensor:
        # A position teaches step k if its answer has more than k positions before it.
        steps = torch.arange(self.steps(progress))[:, None]
        return (batch.offsets > steps).sum(1)

    def loss(self, batch: Batch, progress: float, counts: Tensor | None = None) -> Tensor:
        outputs = self.unroll(self.model, batch, self.steps(progress))
        if counts is None:
            counts = self.counts(batch, progress)
        return self._lined_up_loss(batch, outputs, counts)

    @torch.no_grad()
    def replay(self, batch: Batch, depth: int) -> Tensor:
        model = copy.deepcopy(self.model)
        for parameter in model.parameters():
            parameter.copy_(parameter.to(self._target.dtype))  # rounded as in the saved files
        columns = [logits.argmax(-1) for logits in self.logits(model, batch, depth)]
        return self.vocabulary[torch.cat(columns, dim=1)]

    def _lined_up_loss(
        self, batch: Batch, outputs: Tensor, counts: Tensor, ahead: bool = True
    ) -> Tensor:
        """The loss of `outputs`, as `unroll` returns them.

        They are first regrouped by teacher position, so that the target's logits are computed once
        for all steps. Without `ahead`, every step predicts the same token as the first.
        """
        steps = torch.arange(len(outputs))[:, None]  # [K, 1]
        teacher_positions, output_indices, valid = _align_with_teachers(batch, steps, ahead)
        decay = torch.where(valid, self._objective.loss_decay**steps, 0)
        device = outputs.device
        weights = upload(decay / counts[:, None].clamp(min=1), device)  # [K, T]
        states = outputs[upload(steps, device), upload(output_indices, device)]  # [K, T, H]
        teacher_states = take(batch.features.final, teacher_positions).float()  # [T, H]

        def weighted_sum(scores: TokenLosses, chunk: slice, *_: Tensor) -> Tensor:
            return (scores.losses * weights[:, chunk]).sum()

        head = self._head.weight
        if self._shares_head(batch) and wants_tiles(len(head), head.device):
            sharpened = teacher_states * self._objective.teacher_sharpness
            loss = tiled_cross_entropy(states, sharpened, head, weights)
        else:
            loss = self._distil(states, batch, teacher_positions[None], weighted_sum)
        return loss + self._feature_loss(states, teacher_states, weights)

    def _shares_head(self, batch: Batch) -> bool:
        """Whether the loss is a cross-entropy in which one frozen matrix gives all the logits."""
        if self._objective.loss != "kl" or batch.logits is not None:
            return False
        return self._head.plain and not self.head_parameters()

    def _distil(
        self,
        states: Tensor,
        batch: Batch,
        teacher_positions: Tensor,
        total: Callable[[TokenLosses, slice, Tensor, Tensor], Tensor],
        needs_acceptance: bool = False,
    ) -> Tensor:
        """The distillation loss of `states` [K, T, H], computed for a chunk of T at a time.

        `teacher_positions` is [K, T], or [1, T] if all steps share them. `total` reduces one chunk
        to a scalar. Its arguments are the chunk's losses, its slice of T, its states and logits.
        """
        objective = self._objective
        how = Distillation(objective.loss, objective.teacher_sharpness, needs_acceptance)
        positions = upload(teacher_positions, states.device)
        previous = batch.next_tokens[positions - 1].expand(len(states), -1)
        labels = self.columns(batch.next_tokens[positions])

        def chunk_loss(chunk_states: Tensor, chunk: slice) -> Tensor:
            if batch.logits is None:
                teacher_logits = self._head(batch.features.final[positions[:, chunk]].float())
            else:
                stored_logits = take(batch.logits, teacher_positions[:, chunk])
                teacher_logits = upload(stored_logits, states.device)[..., self.vocabulary]
            logits = self._distilled_logits(chunk_states, previous[:, chunk])
            scores = self._token_losses(logits, teacher_logits, labels[:, chunk], how)
            return total(scores, chunk, chunk_states, logits)

        return chunked(chunk_loss, states, self.head_parameters(), len(self.vocabulary))

    def _distilled_logits(self, states: Tensor, previous: Tensor) -> Tensor:
        """The logits that the loss scores. A head that decodes only a shortlist scores them all."""
        return self.project(self.model, states, previous)

    def _feature_loss(self, states: Tensor, teacher: Tensor, weights: Tensor) -> Tensor | float:
        """The smooth-L1 distance from `states` [K, T, H] to the target's final states, `teacher`.

        Both are divided by the teacher's RMS, so the term does not depend on the target's scale.
        """
        if not self._objective.feature_loss or teacher.shape[-1] != states.shape[-1]:
            return 0.0
        scale = (teacher.square().mean(-1, keepdim=True) + 1e-12).rsqrt()
        scaled_teacher = (teacher * scale).expand_as(states)
        errors = F.smooth_l1_loss(states * scale, scaled_teacher, reduction="none").mean(-1)
        return self._objective.feature_loss * (errors * weights).sum()

    def _is_target_head(self, weight: Tensor) -> bool:
        if weight.shape != self._head.weight.shape:
            return False
        return weight.allclose(self._head.weight, rtol=_BFLOAT16_RTOL)

    def _borrow_head(self, head: nn.Module | None) -> None:
        """Give `head` the target's own rows and freeze it, which leaves no head to learn."""
        if head is not None:
            head.requires_grad_(False)
            head.get_parameter("weight").data = self._head.weight

    def _tensors(self) -> dict[str, Tensor]:
        """CPU copies of the weights to save, in the target's dtype. Buffers keep their own."""
        buffer_addresses = {buffer.data_ptr() for buffer in self.model.buffers()}
        tensors = {}
        for name, tensor in checkpoint_tensors(self.model).items():
            is_buffer = tensor.data_ptr() in buffer_addresses
            dtype = tensor.dtype if is_buffer else self._target.dtype
            tensors[name] = tensor.to("cpu", dtype, copy=True)
        return tensors


def _align_with_teachers(batch: Batch, steps: Tensor, ahead: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Find, for each teacher position and each of `steps` [K, 1], the output that it teaches.

    Returns the teacher positions [T], each output's index among this rank's scored positions
    [K, T], and a mask [K, T]. The mask is false where the step would have been drafted from before
    the answer's start, or on another rank.
    """
    distances = 1 + (steps if ahead else torch.zeros_like(steps))  # from a step's origin
    scored = batch.own_of(batch.scored)
    teacher_positions = (scored + distances).unique()
    teacher_positions = teacher_positions[teacher_positions < len(batch)]
    teacher_positions = teacher_positions[batch.offsets[teacher_positions] > 0]

    origins = teacher_positions - distances  # [K, T]: the position that each step is drafted from
    output_indices = torch.searchsorted(scored, origins).clamp(max=len(scored) - 1)
    valid = (scored[output_indices] == origins) & (batch.offsets[teacher_positions] > steps)
    return teacher_positions, output_indices, valid


@torch.no_grad()
def norm_gain(target: EmbeddingAndHead) -> Tensor:
    """[H]: what the target's final norm multiplies each dimension by.

    It is measured, so that it holds for a weight `w`, for `1 + w` and for a LayerNorm. Alternating
    signs are normalised already, and the difference between two outputs cancels a bias.
    """
    _, width = target.spec.end_widths
    signs = (-1.0) ** torch.arange(width, device=target.kernels.device)
    positive, negative = target.final_norm(torch.stack([signs, -signs])).float()
    return (positive - negative) / 2 * signs


def require_one_width(spec: TargetSpec, method: str) -> None:
    """Refuse a target whose embedding or head has another width than its layers."""
    if set(spec.end_widths) != {spec.shape.width}:
        raise ForedraftError(
            f"the embedding or head of {spec.name} is not as wide as its layers, which {method} "
            "needs; use the default method"
        )
