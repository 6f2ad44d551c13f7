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

_FILE = "drafter.pt2"


class _Program(nn.Module):
    def __init__(self, model: Any, vocabulary: Tensor) -> None:
        super().__init__()
        self.model, self.vocabulary = model, nn.Buffer(vocabulary.clone())

    def forward(self, input_ids: Tensor, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the target's id for each of their columns."""
        real = torch.ones_like(input_ids, dtype=torch.bool)
        logits, _ = self.model.batched(Inputs(input_ids, hidden_states, real, self.vocabulary))
        return logits, self.vocabulary.clone()


def write_program(
    checkpoint: DrafterCheckpoint, ends: EmbeddingAndHead, partial: Path, folder: Path
) -> str:
    """Returns a command that runs it."""
    program = _Program(checkpoint.standalone(ends), checkpoint.vocabulary).requires_grad_(False)
    width, generator = (
        len(checkpoint.aux_layers) * ends.spec.shape.width,
        torch.Generator().manual_seed(0),
    )

    def inputs(*size: int) -> tuple[Tensor, Tensor]:
        ids = torch.randint(ends.spec.vocabulary, size, generator=generator)
        return ids, torch.randn(*size, width, generator=generator)

    sizes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    exported = torch.export.export(program, inputs(2, 7), dynamic_shapes=(sizes, sizes))
    # With examples it would refuse sizes of 1, which tracing assumes away. They are checked below.
    exported.example_inputs = None
    torch.export.save(exported, partial / _FILE)
    read = torch.export.load(partial / _FILE).module()
    for given in (inputs(1, 1), inputs(3, 20)):
        if not read(*given)[0].allclose(program(*given)[0], rtol=1e-3, atol=1e-3):
            raise ForedraftError(
                "the program gives other logits than the drafter; report this fault"
            )
    code = (
        f"import torch; drafter = torch.export.load({str(folder.resolve() / _FILE)!r}).module(); "
        f"print(drafter(torch.tensor([[0, 1]]), torch.randn(1, 2, {width}))[0].shape)"
    )
    return shlex.join(["python", "-c", code])
