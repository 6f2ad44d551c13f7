"""The training loop. It keeps the weights with the best acceptance length on held-out answers."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import NamedTuple

import torch

from foredraft.core.errors import ForedraftError
from foredraft.core.progress import progress_bar
from foredraft.core.stop import Stopped, deferred_signals
from foredraft.datagen.clock import Clock, SaveSchedule
from foredraft.distributed.parallel_dims import ParallelDims
from foredraft.methods.base import TrainableDrafter
from foredraft.methods.training.replay import replay_conversations
from foredraft.train.checkpoint import Progress, save_checkpoint
from foredraft.train.folder import RunFolder
from foredraft.train.learner import Learner
from foredraft.train.loader import BatchLoader, Position, Step
from foredraft.train.metrics import LogMetrics, metrics_logger
from foredraft.train.optimizers import learning_rate_scale
from foredraft.train.options import TrainingConfig
from foredraft.train.statistics import acceptance_length

log = logging.getLogger(__name__)

_CHECKS = (0.1, 0.4, 0.7, 0.9)  # the drafter is evaluated at these shares of the run, and at 1
# A timed run skips an evaluation unless it has trained this many times as long as one takes.
_TRAINING_PER_EVALUATION = 20
_MAX_SECONDS_BETWEEN_CHECKPOINTS = 600


class _Status(NamedTuple):
    """What the ranks must agree on before each step, since each has its own clock and signals."""

    done: float  # the share of the run
    checkpoint_is_due: bool
    signal: int  # the number of one that asks the run to stop, or 0


@dataclass
class Trainer:
    """Steps the learner, evaluates the drafter and saves checkpoints. Every rank runs one.

    It advances `progress` in place. Throughout, `done` is the share of the run that is over.
    """

    trainable: TrainableDrafter
    learner: Learner
    loader: BatchLoader
    options: TrainingConfig
    progress: Progress
    peak_learning_rate: float
    seed: int
    folder: RunFolder
    parallel_dims: ParallelDims
    clock: Clock
    save_drafter: Callable[[], None]  # called on rank 0, whenever the drafter is the best so far

    def __post_init__(self) -> None:
        self.eval_depth = self.options.eval_depth
        if self.trainable.max_depth:
            self.eval_depth = min(self.eval_depth, self.trainable.max_depth)
        self._save_schedule = SaveSchedule(longest=_MAX_SECONDS_BETWEEN_CHECKPOINTS)
        self._log_metrics: LogMetrics = lambda step, metrics: None  # only rank 0 logs
        self._last_step_seconds = 0.0
        self._last_eval_seconds = 0.0
        self._last_eval_step: int | None = None

    def run(self) -> None:
        """Train for the steps or epochs asked, or so that the last evaluation ends on time."""
        progress = self.progress
        is_first_rank = self.parallel_dims.world.is_first_rank
        if progress.step == 0:
            progress.started = self.clock.now()
        with ExitStack() as stack:
            stop = stack.enter_context(deferred_signals())
            if is_first_rank:
                logger = metrics_logger(
                    self.folder.path, self.options.track, progress.settings, progress.step
                )
                self._log_metrics = stack.enter_context(logger)
            show = stack.enter_context(progress_bar("Training", is_first_rank))
            start = Position(progress.epoch, progress.cursor)
            steps = self.loader.steps(
                self.seed, progress.batch_tokens, self.options.accumulate, start
            )
            stack.enter_context(closing(steps))

            if self.trainable.pretrained and progress.checked < 0:
                self._evaluate(0.0)  # so that the drafter that is kept is never worse than this one
            while True:
                status = self._agree_on_status(stop.number)
                if progress.step > 0 and (status.checkpoint_is_due or status.signal):
                    self._save_checkpoint()
                if status.signal:
                    raise Stopped(status.signal)
                if status.done >= 1:
                    break
                loss = self._train_step(steps, status.done)
                if self._evaluation_is_due(status.done):
                    self._evaluate(status.done)
                show(status.done, f"step {progress.step:,}, loss {loss:.2f}")
            if self._last_eval_step != progress.step:
                self._evaluate(1.0)
            stop.number = 0  # a late signal is dropped, since what is left takes no time

    def _agree_on_status(self, signal: int) -> _Status:
        """Rank 0's clock decides, and a signal on any rank stops them all."""
        own = _Status(self._share_done(), self._checkpoint_is_due(), signal)
        statuses = self.parallel_dims.world.all_gather_object(own)
        return statuses[0]._replace(signal=max(status.signal for status in statuses))

    def _share_done(self) -> float:
        options = self.options
        progress = self.progress
        if options.steps:
            return progress.step / options.steps
        if options.seconds is None:
            epochs = progress.epoch + progress.cursor / len(self.loader.conversations.training)
            return epochs / (options.epochs or 1)
        if progress.step == 0:
            return 0.0
        # One more step and the last evaluation must still fit.
        end = options.seconds - self._last_eval_seconds - self._last_step_seconds
        return (self.clock.now() - progress.started) / max(end - progress.started, 1e-9)

    def _checkpoint_is_due(self) -> bool:
        if self.options.save_steps:
            return self.progress.step % self.options.save_steps == 0
        return self._save_schedule.due

    def _evaluation_is_due(self, done: float) -> bool:
        options = self.options
        if options.eval_steps and self.progress.step % options.eval_steps == 0:
            return True
        earliest = self.progress.checked
        if options.seconds:
            earliest += _TRAINING_PER_EVALUATION * self._last_eval_seconds / options.seconds
        return any(earliest < point <= done for point in _CHECKS)

    def _train_step(self, steps: Iterator[Step], done: float) -> float:
        """One optimiser step. Returns its loss."""
        progress = self.progress
        start = self.clock.now()
        step = self._fetch_step(steps)
        rate = self.peak_learning_rate * learning_rate_scale(self.options, progress.step, done)
        device_loss = self.learner.gradients(step.batches, done)
        device_norm = self.learner.update(rate)
        # The one wait for the device, once all of the step is queued.
        loss, gradient_norm = torch.stack([device_loss, device_norm]).tolist()
        if not (math.isfinite(loss) and math.isfinite(gradient_norm)):
            kept = (
                ", and the last good checkpoint is kept" if self.folder.checkpoint.exists() else ""
            )
            raise ForedraftError(
                f"the loss or its gradient is not finite at step {progress.step + 1}{kept}; "
                "run it again with a lower --learning-rate"
            )
        progress.step += 1
        progress.epoch, progress.cursor = step.next_position

        now = self.clock.now()
        self._last_step_seconds = now - start
        metrics = {
            "loss": loss,
            "gradient_norm": gradient_norm,
            "learning_rate": rate,
            "seconds": now,
            "tokens_per_second": step.num_tokens / max(self._last_step_seconds, 1e-9),
        }
        self._log_metrics(progress.step, metrics)
        return loss

    def _fetch_step(self, steps: Iterator[Step]) -> Step:
        """If the source of hidden states fails, the work so far is saved before the run stops."""
        try:
            with self.learner.nvtx_range("features"):
                return next(steps)
        except ForedraftError:
            # Saving is a collective, which ranks that have not failed would not join.
            if self.progress.step > 0 and self.parallel_dims.world.size == 1:
                self._save_checkpoint()
            raise

    def _evaluate(self, done: float) -> None:
        """Measure the held-out acceptance length, and save the drafter if it is the best yet."""
        progress = self.progress
        start = self.clock.now()
        with self.learner.unsharded():
            counts = self._held_out_counts()
            acceptance = acceptance_length(counts)
            if progress.step == 0:
                progress.counts_before = counts
            progress.checked = done
            log.info("step %d: held-out acceptance length %.3f", progress.step, acceptance)
            is_best = acceptance >= progress.best
            if is_best:
                self.parallel_dims.run_on_first_rank(self.save_drafter)
                progress.best = acceptance
                progress.best_counts = counts
            progress.ended_at_its_best = is_best
        metrics = {"acceptance_length": acceptance, "seconds": self.clock.now()}
        self._log_metrics(progress.step, metrics)
        # The checkpoint must know this score, or a resumed run might save a worse drafter over it.
        if is_best and progress.step > 0 and done < 1:
            self._save_checkpoint()
        self._last_eval_seconds = self.parallel_dims.world.broadcast(self.clock.now() - start)
        self._last_eval_step = progress.step

    def _held_out_counts(self) -> list[tuple[int, int]]:
        own = replay_conversations(self.trainable, self.loader.held_out(), self.eval_depth)
        by_rank = self.parallel_dims.drafter_data_parallel.all_gather_object(own)
        return self.parallel_dims.world.broadcast([each for counts in by_rank for each in counts])

    def _save_checkpoint(self) -> None:
        with self._save_schedule:
            self.progress.seconds = self.clock.now()
            tensors = self.learner.state_dict()
            self.parallel_dims.run_on_first_rank(
                lambda: save_checkpoint(self.folder.checkpoint, self.progress, tensors)
            )
