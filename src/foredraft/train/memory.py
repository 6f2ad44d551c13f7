"""The memory that training a drafter takes, and refusing a run that would not fit."""

import torch

from foredraft.datagen.host_memory import host_memory
from foredraft.methods.base import TrainableDrafter
from foredraft.train.learner import uses_autocast
from foredraft.train.loader import EVAL_BATCH_TOKENS
from foredraft.train.plan import Plan

FP32_BYTES = 4
# A weight, AdamW's two moments, and a gradient or an evaluation's copy of the weight.
_BYTES_PER_TRAINED_PARAMETER = 4 * FP32_BYTES
_BYTES_PER_FROZEN_PARAMETER = 2 * FP32_BYTES  # a weight, and an evaluation's copy
# The drafter is one FSDP unit, so within a step each rank has its whole weights and gradients.
_GATHERED_BYTES_PER_PARAMETER = 2 * FP32_BYTES
_BF16_COPY_BYTES = 2  # of each weight, under autocast
# An evaluation peaks at about this many fp32 copies of its batch's hidden states.
_EVALUATION_COPIES = 8
# oneDNN keeps a plan for each shape of bf16 matmul that it meets, up to about this much.
_ONEDNN_PLAN_BYTES = 570_000_000


def training_memory(plan: Plan, trainable: TrainableDrafter) -> dict[str, int]:
    """The bytes that training and evaluating take on each rank beside the target, by use."""
    device = plan.target_source.device
    num_shards = plan.parallel_dims.world.size if plan.config.parallel.fsdp else 1
    state_width = (len(plan.drafter.aux_layers) + 1) * plan.target_source.spec.shape.width
    autocasts = uses_autocast(plan.config.training, device, trainable.model)
    memory = drafter_memory(trainable, state_width, num_shards, autocasts)
    if autocasts and device.type == "cpu":
        memory["oneDNN"] = _ONEDNN_PLAN_BYTES
    return memory


def drafter_memory(
    trainable: TrainableDrafter, state_width: int, num_shards: int, autocasts: bool
) -> dict[str, int]:
    """The part of that which any device needs. `state_width` is a token's hidden states'."""
    parameters = list(trainable.model.parameters())
    num_trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    num_frozen = sum(parameter.numel() for parameter in parameters) - num_trained
    drafter = _BYTES_PER_TRAINED_PARAMETER * num_trained // num_shards
    drafter += _BYTES_PER_FROZEN_PARAMETER * num_frozen
    if num_shards > 1:
        drafter += _GATHERED_BYTES_PER_PARAMETER * num_trained
    if autocasts:
        drafter += _BF16_COPY_BYTES * (num_trained + num_frozen)
    activations = _EVALUATION_COPIES * EVAL_BATCH_TOKENS * state_width * FP32_BYTES
    return {"drafter": drafter, "activations": activations}


def check_training_fits(plan: Plan, trainable: TrainableDrafter) -> None:
    """On a CPU, refuse a drafter that cannot be trained in the memory that is left.

    Its weights, which exist already, are not asked for again. Every rank must call it.
    """
    if plan.target_source.device.type != "cpu":
        return
    weights = sum(parameter.nbytes for parameter in trainable.model.parameters())
    needed = sum(training_memory(plan, trainable).values()) - weights
    fix = "or use a smaller or quantised target"
    if not plan.config.training.warm_start and hasattr(plan.drafter.options, "intermediate_size"):
        fix = f"lower --intermediate-size, {fix}"
    host_memory(plan.parallel_dims.world).require(needed, "training the drafter", fix)


def smallest_trainable(plan: Plan) -> TrainableDrafter:
    """The run's drafter before there are any answers, and so with its least vocabulary."""
    no_counts = torch.zeros(plan.target_source.spec.vocabulary)
    return plan.trainable(no_counts, None)
