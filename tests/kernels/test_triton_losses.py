"""Triton's fused loss against autograd on PyTorch's ops."""

from typing import get_args

import pytest
import tiny
import torch
from random_batches import random_batch

from foredraft.kernels.torch_losses import Distillation, Loss, token_losses

VOCABULARY = 4500  # three steps of the kernel, the last of them ragged
DSPARK = {"markov_rank": 4, "confidence_head": True, "block_size": 3}


def scores_and_gradient(compute, device, logits, teacher, labels, how):
    logits = logits.to(device).requires_grad_()
    scores = compute(logits, teacher.to(device), labels.to(device), how)
    weights = torch.arange(1.0, 7).view(2, 3).to(device)
    (gradient,) = torch.autograd.grad((scores.losses * weights).sum(), logits)
    return [None if each is None else each.detach().cpu() for each in (*scores, gradient)]


@pytest.mark.parametrize("loss", get_args(Loss))
@pytest.mark.parametrize(("dtype", "teachers"), [(torch.float32, 1), (torch.float16, 2)])
def test_losses_and_gradients_are_autograds(triton_on, each_device, loss, dtype, teachers):
    kernels = triton_on(each_device)
    teacher = 4 * torch.randn(teachers, 3, VOCABULARY)
    teacher[0, 0, 4400] = teacher[0, 1, 7] = 17  # the greatest comes in the last step, or the first
    logits = teacher + 2 * torch.randn(2, 3, VOCABULARY)
    logits[1, 1, 9] = 60  # its acceptance is under the floor of "lk-alpha"
    teacher[0, 2, :2100] = -torch.inf  # more than a whole step of tokens that are ruled out
    labels = torch.tensor([[4400, -1, 0], [-1, 7, 2500]])[:teachers]
    how = Distillation(loss, sharpness=1.25, needs_acceptance=teachers == 2)
    inputs = (logits.to(dtype), teacher.to(dtype), labels, how)
    found = scores_and_gradient(kernels.token_losses, kernels.device, *inputs)
    expected = scores_and_gradient(token_losses, "cpu", *inputs)
    torch.testing.assert_close(found[:3], expected[:3], atol=2e-5, rtol=1e-4)
    tolerance = 1e-4 if dtype == torch.float32 else 3e-3
    torch.testing.assert_close(found[3], expected[3], atol=2e-5, rtol=tolerance)


def test_a_drafter_trains_on_it(triton_on, each_device, target_folder, monkeypatch):
    """DSpark's loss reads all three of its results."""
    target = tiny.load_target(target_folder, device=each_device, dtype="float32", kernels="torch")
    found = []
    for kernels in (target.kernels, triton_on(each_device)):
        monkeypatch.setattr(target.kernels, "token_losses", kernels.token_losses)
        trainable = tiny.make_trainable(target, method="dflash", **DSPARK)
        batch = random_batch(target.spec, trainable.aux_layers, [12, 9], kernels.device)
        trained = [each for each in trainable.model.parameters() if each.requires_grad]
        loss = trainable.loss(batch, 1.0)
        found.append([loss, *torch.autograd.grad(loss, trained, materialize_grads=True)])
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-3)
