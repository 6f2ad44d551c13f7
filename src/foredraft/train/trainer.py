"""The optimisation loop. It keeps the weights that accept most on held-out answers."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass

from foredraft.core.errors import ForedraftError
from foredraft.core.progress import progress_bar
from foredraft.core.stop import Stopped, deferred_signals
from foredraft.datagen.clock import Clock, SaveSchedule
from foredraft.distributed.parallel_dims import ParallelDims
from foredraft.methods.base import TrainableDrafter
from foredraft.methods.training.replay import replay_acceptance
from foredraft.train.checkpoint import Progress, save_checkpoint
from foredraft.train.folder import RunFolder
from foredraft.train.learner import Learner
from foredraft.train.loader import BatchLoader, Step
from foredraft.train.metrics import LogMetrics, metrics_logger
from foredraft.train.optimizers import learning_rate_scale
from foredraft.train.options import TrainingConfig

log = logging.getLogger(__name__)

_CHECKS = (0.1, 0.4, 0.7, 0.9)  # held-out acceptance is measured at these points, and at the end


@dataclass
class Trainer:
    trainable: TrainableDrafter
    learner: Learner
    feed: BatchLoader
    options: TrainingConfig
    progress: Progress
    rate: float
    seed: int
    folder: RunFolder
    ranks: ParallelDims
    clock: Clock
    save_drafter: Callable[[], None]

    def __post_init__(self) -> None:
        self.depth = min(
            self.options.eval_depth, self.trainable.max_depth or self.options.eval_depth
        )
        self._saving = SaveSchedule(longest=600)
        self._record: LogMetrics = lambda *_: None
        self._check_seconds = self._step_seconds = 0.0
        self._checked_step = -1

    def run(self) -> None:
        """Train until the time is up, the last check included, or for the steps or epochs asked."""
        options, at, world = self.options, self.progress, self.ranks.world
        at.started = at.started if at.step else self.clock.now()
        with ExitStack() as stack:
            stop = stack.enter_context(deferred_signals())
            if world.is_first_rank:
                arguments = self.folder.path, options.track, at.settings, at.step
                self._record = stack.enter_context(metrics_logger(*arguments))
            show = stack.enter_context(progress_bar("Training", world.is_first_rank))
            plan = self.seed, at.batch_tokens, options.accumulate, at.epoch, at.cursor
            steps = stack.enter_context(closing(self.feed.steps(*plan)))
            if self.trainable.pretrained and at.checked < 0:  # what is kept is then never worse
                self._check(0.0)
            while True:
                views = world.all_gather_object((self._done(), self._saving.due, stop.number))
                (done, due, _), signal = views[0], max(view[2] for view in views)
                every = options.save_steps
                if at.step and (signal or (at.step % every == 0 if every else due)):
                    self._checkpoint()
                if signal:
                    raise Stopped(signal)
                if done >= 1:
                    break
                loss = self._step(steps, done)
                if self._check_is_due(done):
                    self._check(done)
                show(done, f"step {at.step:,}, loss {loss:.2f}")
            if self._checked_step != at.step:
                self._check(1.0)
            stop.number = 0  # what is left takes no time

    def _done(self) -> float:
        options, at = self.options, self.progress
        if options.steps:
            return at.step / options.steps
        if options.seconds is None:
            return (at.epoch + at.cursor / len(self.feed.stored.training)) / (options.epochs or 1)
        end = options.seconds - self._check_seconds - self._step_seconds
        return (self.clock.now() - at.started) / max(end - at.started, 1e-9) if at.step else 0.0

    def _check_is_due(self, done: float) -> bool:
        options, at = self.options, self.progress
        if options.eval_steps and at.step % options.eval_steps == 0:
            return True
        # A timed run skips a point unless it has trained twenty times as long as a check takes.
        wait = 20 * self._check_seconds / options.seconds if options.seconds else 0.0
        return any(at.checked + wait < point <= done for point in _CHECKS)

    def _step(self, steps: Iterator[Step], done: float) -> float:
        at, start = self.progress, self.clock.now()
        try:
            with self.learner.nvtx_range("features"):
                step = next(steps)
        except ForedraftError:
            if at.step and self.ranks.world.size == 1:  # other ranks would not come to save
                self._checkpoint()
            raise
        rate = self.rate * learning_rate_scale(self.options, at.step, done)
        loss = self.learner.gradients(step.batches, done)
        norm = self.learner.update(rate)
        if not math.isfinite(loss + norm):
            kept = ", and the last good checkpoint is kept" * self.folder.checkpoint.exists()
            raise ForedraftError(
                f"the loss or its gradient is not finite at step {at.step + 1}{kept}; "
                "run it again with a lower --learning-rate"
            )
        at.step, at.epoch, at.cursor = at.step + 1, step.epoch, step.cursor
        now = self.clock.now()
        self._step_seconds = now - start
        figures = {"loss": loss, "gradient_norm": norm, "learning_rate": rate, "seconds": now}
        self._record(at.step, figures | {"tokens_per_second": step.tokens / max(now - start, 1e-9)})
        return loss

    def _check(self, done: float) -> None:
        at, start = self.progress, self.clock.now()
        with self.learner.unsharded():
            own = replay_acceptance(self.trainable, self.feed.held_out(), self.depth)
            tokens, passes = map(
                sum, zip(*self.ranks.drafter_data_parallel.all_gather_object(own), strict=True)
            )
            acceptance, at.checked = self.ranks.world.broadcast(tokens / max(passes, 1)), done
            log.info("step %d: held-out acceptance length %.3f", at.step, acceptance)
            better = acceptance >= at.best
            if better:
                self.ranks.run_on_first_rank(self.save_drafter)
                at.best = acceptance
        self._record(at.step, {"acceptance_length": acceptance, "seconds": self.clock.now()})
        if better and at.step and done < 1:  # or a resumed run might replace it with a worse one
            self._checkpoint()
        self._check_seconds = self.ranks.world.broadcast(self.clock.now() - start)
        self._checked_step = at.step

    def _checkpoint(self) -> None:
        with self._saving:
            self.progress.seconds, tensors = self.clock.now(), self.learner.state_dict()
            self.ranks.run_on_first_rank(
                lambda: save_checkpoint(self.folder.checkpoint, self.progress, tensors)
            )
