"""The optimisation loop. It keeps the weights that accept most on held-out answers."""

import itertools
import logging
import math
import random
import time
from collections.abc import Callable, Iterator

import torch

from foredraft.core.errors import ForedraftError
from foredraft.core.progress import progress_bar
from foredraft.data.features import Conversation, FeatureStore
from foredraft.methods.interface import Student
from foredraft.targets.interface import Target
from foredraft.train.options import Training
from foredraft.train.replay import replay_acceptance

log = logging.getLogger(__name__)

_WARMUP_STEPS = 20
_CHECKS = (0.1, 0.4, 0.7, 0.9)  # held-out acceptance is measured at these points, and at the end


def batch_tokens(options: Training, device: torch.device) -> int:
    return options.batch_tokens or (512 if device.type == "cpu" else 8192)


def learning_rate_scale(step: int, progress: float) -> float:
    """Warm up, hold, then fall to almost nothing over the second half."""
    warm = max((step + 1) / _WARMUP_STEPS, 10 * progress)
    return min(1.0, warm, max(0.02, 2 * (1 - progress)))


class Fit:
    def __init__(
        self,
        student: Student,
        target: Target,
        options: Training,
        training: FeatureStore,
        held_out: FeatureStore,
        save: Callable[[], None],
    ) -> None:
        self.best, self.steps = 0.0, 0
        self._student, self._options, self._save = student, options, save
        self._training, self._held_out, self._device = training, held_out, target.kernels.device
        self.depth = min(options.eval_depth, student.max_depth or options.eval_depth)
        usual = (1e-4 if student.pretrained else 1e-3) * min(1, 1024 / target.spec.shape.width)
        self._rate = options.learning_rate or usual
        self._parameters = [p for p in student.model.parameters() if p.requires_grad]
        self._optimizer = torch.optim.AdamW(
            self._parameters, betas=(0.9, 0.95), weight_decay=0.0, fused=True
        )
        self._check_seconds = 0.0

    def run(self, deadline: float | None) -> None:
        """Train until the deadline, the last check included, or for the steps or epochs asked."""
        checks, start = list(_CHECKS), time.monotonic()
        loss, step_seconds = math.nan, 0.0
        if self._student.pretrained:  # so that what is kept is never worse than what was there
            self._check(loss)
        with progress_bar("Training") as show:
            for progress, group in self._schedule():
                now = time.monotonic()
                if deadline is not None:
                    end = deadline - self._check_seconds - step_seconds
                    progress = (now - start) / max(end - start, 1e-9) if self.steps else 0.0
                if progress >= 1:
                    break
                loss = self._step(group, progress)
                step_seconds = time.monotonic() - now
                if checks and progress >= checks[0]:
                    checks = [point for point in checks if point > progress]
                    self._check(loss)
                show(progress, f"step {self.steps:,}, loss {loss:.2f}")
            self._check(loss)

    def _schedule(self) -> Iterator[tuple[float, list[Conversation]]]:
        options, shuffle = self._options, random.Random(self._options.seed)
        for epoch in itertools.count():
            groups = self._training.groups(batch_tokens(options, self._device), shuffle)
            for index, group in enumerate(groups):
                if options.steps:
                    yield self.steps / options.steps, group
                else:
                    yield (epoch + index / len(groups)) / (options.epochs or math.inf), group

    def _step(self, group: list[Conversation], progress: float) -> float:
        self._optimizer.param_groups[0]["lr"] = self._rate * learning_rate_scale(
            self.steps, progress
        )
        loss = self._student.loss(self._training.pack(group, self._device), progress)
        loss.backward()
        if not torch.nn.utils.clip_grad_norm_(self._parameters, 1.0).isfinite():
            kept = "; the best drafter so far is saved" if self.best else ""
            raise ForedraftError(
                f"training diverged at step {self.steps + 1}{kept}; lower --learning-rate"
            )
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.steps += 1
        return loss.item()

    def _check(self, loss: float) -> None:
        start, depth = time.monotonic(), self.depth
        acceptance = replay_acceptance(self._student, self._held_out, depth, self._device)
        log.info(
            "step %d: loss %.2f, held-out acceptance length %.3f", self.steps, loss, acceptance
        )
        if acceptance >= self.best:
            self.best = acceptance
            self._save()
        self._check_seconds = time.monotonic() - start
