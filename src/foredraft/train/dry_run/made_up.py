"""What both kinds of estimate use: a batch like the data's, and the sizes of what a pass keeps."""

import math
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn

from foredraft.core.span import HiddenStates
from foredraft.data.features.samples import Conversation, Sample, pack
from foredraft.datagen.size import SizeEstimate
from foredraft.distributed.group import SINGLE_RANK, Group
from foredraft.methods.base import TrainableDrafter
from foredraft.nn.batch import Batch
from foredraft.nn.losses import chunk_size
from foredraft.train.dry_run.needs import TargetCosts
from foredraft.train.forecast import TargetSpeed
from foredraft.train.memory import FP32_BYTES
from foredraft.train.plan import Plan
from foredraft.train.sources.generated import GeneratedSource

_CHECKPOINT_BYTES_PER_PARAMETER = 3 * FP32_BYTES  # a weight, and AdamW's two moments
_LOSS_BYTES_PER_LOGIT = 6 * FP32_BYTES  # for the temporaries of one chunk of the loss
_COPIES_WHILE_SAVING = 2  # each file is written beside the one that it replaces


def zipf_counts(vocabulary: int, num_tokens: float) -> Tensor:
    """[vocabulary]: how often each token occurs in that much text, by Zipf's law."""
    ranks = torch.arange(1, vocabulary + 1)
    return num_tokens / (ranks * math.log(vocabulary))


def made_up_batch(
    plan: Plan,
    size: SizeEstimate,
    length: int,
    max_tokens: int,
    device: torch.device,
    group: Group = SINGLE_RANK,
) -> Batch:
    """Random hidden states, in conversations that have the data's length and share of answers."""
    spec = plan.target_source.spec
    answer_share = min(1, (size.generated_per_record or length / 2) / length)
    length = min(length, max_tokens)
    prompt_length = max(1, length - max(3, round(length * answer_share)))
    mask = [position >= prompt_length for position in range(length)]

    generator = torch.Generator().manual_seed(0)
    aux_width = len(plan.drafter.aux_layers) * spec.shape.width
    hidden_states = HiddenStates(
        torch.randn(length - 1, aux_width, generator=generator),
        torch.randn(length - 1, spec.end_widths[1], generator=generator),
    )
    sample = Sample(Conversation(0, [0] * length, mask), hidden_states)
    return pack([sample] * (max_tokens // length), device, group=group)


def target_costs(
    data: GeneratedSource,
    size: SizeEstimate,
    length: int,
    speed: TargetSpeed,
    memory: dict[str, int],
) -> TargetCosts:
    """The passes that a target of this speed runs, for conversations of `length` tokens."""
    collector = data.collector
    if not collector.server:
        seconds_per_record = speed.seconds_per_record(size)
    elif collector.stores:
        seconds_per_record = length * speed.prefill
    else:
        seconds_per_record = 0.0
    if not collector.stores and not size.generated_per_record:
        seconds_per_record = 0.0
    return TargetCosts(
        memory=memory,
        seconds_per_record=seconds_per_record,
        seconds_per_trained_token=0.0 if collector.stores else speed.prefill,
    )


def loss_bytes(device: torch.device) -> int:
    return _LOSS_BYTES_PER_LOGIT * chunk_size(device)


def drafter_disk(trainable: TrainableDrafter, dtype: torch.dtype) -> dict[str, int]:
    parameters = list(trainable.model.parameters())
    num_trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    num_parameters = sum(parameter.numel() for parameter in parameters)
    return {
        "checkpoint": _COPIES_WHILE_SAVING * _CHECKPOINT_BYTES_PER_PARAMETER * num_trained,
        "drafter": _COPIES_WHILE_SAVING * num_parameters * dtype.itemsize,
    }


def peak_saved_bytes(work: Callable[[], object], model: nn.Module) -> int:
    """The most that autograd holds at once while `work` runs, besides the model's weights."""
    weights = {parameter.untyped_storage() for parameter in model.parameters()}
    # By storage, since several saved tensors may be views of one.
    references: Counter[torch.UntypedStorage] = Counter()
    peak = 0

    class Saved:
        """Stands for a saved tensor, and is deleted when autograd lets go of it."""

        def __init__(self, tensor: Tensor) -> None:
            nonlocal peak
            self.tensor = tensor.detach()
            self._storage = tensor.untyped_storage()
            references[self._storage] += 1
            peak = max(peak, sum(each.nbytes() for each in references if each not in weights))

        def __del__(self) -> None:
            references[self._storage] -= 1
            if not references[self._storage]:
                del references[self._storage]

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        work()
    return peak
