"""A run's costs on this machine, from a few timed passes on made-up tokens."""

from functools import partial
from statistics import mean

from foredraft.datagen.clock import Clock
from foredraft.datagen.host_memory import resident_bytes
from foredraft.datagen.size import SizeEstimate
from foredraft.train.dry_run.layout import given_layout
from foredraft.train.dry_run.made_up import (
    drafter_disk,
    loss_bytes,
    made_up_batch,
    peak_saved_bytes,
    target_costs,
    zipf_counts,
)
from foredraft.train.dry_run.needs import DrafterCosts, TargetCosts
from foredraft.train.forecast import seconds_of, time_target
from foredraft.train.learner import Learner
from foredraft.train.memory import check_training_fits, training_memory
from foredraft.train.plan import Plan
from foredraft.train.sources.generated import GeneratedSource

_MAX_TIMED_TOKENS = 2048  # so that a run too large for the device still gets its estimate
_TIMED_PROGRESS = (0.1, 0.5, 0.9)  # a step may cost more as training goes on


class TimedCosts:
    """The costs of a plan whose target is at hand. Making one loads what the run would."""

    def __init__(self, plan: Plan, clock: Clock) -> None:
        self.plan = plan
        self.layout = given_layout(plan.config.parallel, plan.parallel_dims.world.size)
        self.assumptions = ["The run keeps the pace of a few passes that were timed just now."]
        on_cpu = plan.target_source.device.type == "cpu"
        self.program_memory = {"program": resident_bytes()} if on_cpu else {}
        self._embedding_and_head = plan.data.embedding_and_head
        self.loading_seconds = clock.now()

    def target(self, data: GeneratedSource, size: SizeEstimate, length: int) -> TargetCosts:
        """For a target that runs here, on conversations of `length` tokens."""
        write_batch = data.collector.write_batch
        num_requests = write_batch.num_requests(length)
        memory = {
            "target": self.plan.target_source.weight_bytes // self.layout.tensor_parallel,
            "writing": num_requests * length * write_batch.token_bytes,
        }
        speed = time_target(data.collector.target, num_requests)
        return target_costs(data, size, length, speed, memory)

    def drafter(
        self, size: SizeEstimate, length: int, micro_batch_tokens: int, answer_tokens: float
    ) -> DrafterCosts:
        """Train on a small batch, and scale its activations up to a whole micro-batch."""
        plan = self.plan
        device = self._embedding_and_head.kernels.device
        timed_tokens = min(micro_batch_tokens, _MAX_TIMED_TOKENS)
        group = plan.parallel_dims.context_parallel
        batch = made_up_batch(plan, size, length, timed_tokens, device, group)
        token_counts = zipf_counts(plan.target_source.spec.vocabulary, answer_tokens)
        trainable = plan.trainable(token_counts, None)
        check_training_fits(plan, trainable)
        memory = training_memory(plan, trainable)
        learner = Learner(
            trainable, plan.config.training, plan.parallel_dims, self.layout.fsdp, device
        )

        def run_pass(progress: float) -> float:
            return learner.gradients([batch], progress).item()  # reading it waits for the device

        saved_bytes = peak_saved_bytes(partial(run_pass, 1.0), trainable.model)
        activations = saved_bytes * micro_batch_tokens // len(batch) + loss_bytes(device)
        memory["activations"] = max(memory["activations"], activations)  # or an evaluation's
        pass_seconds = mean(seconds_of(partial(run_pass, each)) for each in _TIMED_PROGRESS)
        return DrafterCosts(
            memory=memory,
            disk=drafter_disk(trainable, self._embedding_and_head.dtype),
            seconds_per_token=pass_seconds / len(batch),
            seconds_per_update=seconds_of(lambda: learner.update(0.0).item()),
        )
