"""A drafter as a `torch.export` program, which runs wherever PyTorch does."""

import shlex
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from foredraft.core.errors import ForedraftError
from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint
from foredraft.nn.attention.batched import Inputs
from foredraft.targets.interface import EmbeddingAndHead

PROGRAM_FILE = "drafter.pt2"


class _Program(nn.Module):
    """The module that is traced: a standalone drafter, run on a batch with no padding."""

    def __init__(self, model: Any, vocabulary: Tensor) -> None:
        super().__init__()
        self.model = model
        self.vocabulary = nn.Buffer(vocabulary.clone())

    def forward(self, input_ids: Tensor, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the logits, and the target's id [Vd] for each of their columns.

        `input_ids` is [B, T], and `hidden_states` is [B, T, aux layers * H].
        """
        attention_mask = torch.ones_like(input_ids, dtype=torch.bool)
        inputs = Inputs(input_ids, hidden_states, attention_mask, self.vocabulary)
        logits, _ = self.model.batched(inputs)
        return logits, self.vocabulary.clone()


def write_program(checkpoint: DrafterCheckpoint, target: EmbeddingAndHead, staging: Path) -> None:
    """Write the program to `staging`, and check it."""
    program = _Program(checkpoint.standalone(target), checkpoint.vocabulary).requires_grad_(False)
    width = len(checkpoint.aux_layers) * target.spec.shape.width
    generator = torch.Generator().manual_seed(0)

    def random_inputs(batch_size: int, length: int) -> tuple[Tensor, Tensor]:
        input_ids = torch.randint(target.spec.vocabulary, (batch_size, length), generator=generator)
        hidden_states = torch.randn(batch_size, length, width, generator=generator)
        return input_ids, hidden_states

    dynamic = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}  # batch size and length
    exported = torch.export.export(program, random_inputs(2, 7), dynamic_shapes=(dynamic, dynamic))
    # Tracing assumes that no size is 1, and a program that keeps its example inputs refuses such
    # sizes. They are checked below instead.
    exported.example_inputs = None
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)  # it has this machine's paths
    torch.export.save(exported, staging / PROGRAM_FILE)

    reloaded = torch.export.load(staging / PROGRAM_FILE).module()
    for inputs in (random_inputs(1, 1), random_inputs(3, 20)):
        logits, _ = reloaded(*inputs)
        expected, _ = program(*inputs)
        if not logits.allclose(expected, rtol=1e-3, atol=1e-3):
            raise ForedraftError(
                "the program gives other logits than the drafter; report this fault"
            )


def program_command(checkpoint: DrafterCheckpoint, folder: Path) -> str:
    """A command that runs the program in `folder` once."""
    width = len(checkpoint.aux_layers) * checkpoint.source.spec.shape.width
    code = (
        f"import torch; drafter = torch.export.load({str(folder / PROGRAM_FILE)!r}).module(); "
        f"print(drafter(torch.tensor([[0, 1]]), torch.randn(1, 2, {width}))[0].shape)"
    )
    return shlex.join(["python", "-c", code])
