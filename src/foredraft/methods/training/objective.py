"""The training options that the methods share."""

from pydantic import Field

from foredraft.core.options import Options
from foredraft.nn.losses import Loss


class Objective(Options):
    """What applies to any drafter of a method, be it new or a warm start."""

    loss: Loss = "kl"
    """Forward KL; cross-entropy on the target's best token, or on the stored one; an LK loss."""
    loss_decay: float = Field(0.8, gt=0, le=1)
    """The loss of a guess at depth k + 1 is weighted by this to the power k."""
    feature_loss: float = Field(4.0, ge=0)
    """Weight of a smooth-L1 term toward the target's final state. It helps most on little data."""
    teacher_sharpness: float = Field(1.5, gt=0, le=100)
    """The target's logits are multiplied by this to make the soft labels."""

    @property
    def reads_final_state(self) -> bool:
        return self.loss != "hard" or self.feature_loss > 0


class Unrolling(Objective):
    """For drafters that read their own states."""

    ttt_steps: int = Field(3, ge=1, le=16)
    """Training-time-test steps: how deep the drafter is unrolled."""
    ttt_start: float = Field(0.6, ge=0, lt=1)
    """Share of the run that trains only the first step, which is several times cheaper."""

    def steps(self, progress: float) -> int:
        return self.ttt_steps if progress >= self.ttt_start else 1
