"""The options that choose a drafter's loss."""

from pydantic import Field

from foredraft.core.options import Options
from foredraft.kernels.torch_losses import Loss


class Objective(Options):
    """The loss's options. They leave the model's shape alone, so a warm start takes them too."""

    loss: Loss = "kl"
    """Forward KL; cross-entropy on the target's best token, or on the stored one; an LK loss."""
    loss_decay: float = Field(0.8, gt=0, le=1)
    """The loss of a draft token at depth k + 1 is weighted by this to the power k."""
    feature_loss: float = Field(4.0, ge=0)
    """Weight of a smooth-L1 term toward the target's final state. It helps most on little data."""
    teacher_sharpness: float = Field(1.5, gt=0, le=100)
    """The target's logits are multiplied by this to make the soft labels."""

    @property
    def reads_final_state(self) -> bool:
        """Whether the loss needs the target's final hidden state, and not only the tokens."""
        return self.loss != "hard" or self.feature_loss > 0


class Unrolling(Objective):
    """The loss's options for a drafter that is unrolled on its own states (training-time test)."""

    ttt_steps: int = Field(3, ge=1, le=16)
    """Training-time-test steps: how deep the drafter is unrolled."""
    ttt_start: float = Field(0.6, ge=0, lt=1)
    """Share of the run that trains only the first step, which is several times cheaper."""

    def steps(self, progress: float) -> int:
        """How many steps to unroll once this share of the run is done."""
        return self.ttt_steps if progress >= self.ttt_start else 1
