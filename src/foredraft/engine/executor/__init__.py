"""Executors run the batch that the scheduler chose: eagerly, or with CUDA graphs."""

from typing import NamedTuple, Protocol

from foredraft.engine.request import Request


class PrefillChunk(NamedTuple):
    """The next `num_tokens` tokens of a request that are not in the KV cache yet."""

    request: Request
    num_tokens: int


class ScheduledBatch(NamedTuple):
    """The work of one step. Each request has a slot, and the KV cache has room for all of it."""

    decodes: list[Request]  # each verifies a draft tree, whose size the executor chooses
    prefills: list[PrefillChunk]

    @property
    def num_prefill_tokens(self) -> int:
        return sum(chunk.num_tokens for chunk in self.prefills)


class ExecutionResult(NamedTuple):
    """What running a `ScheduledBatch` produced."""

    new_tokens: dict[Request, list[int]]  # a request in mid-prefill has no entry
    num_decode_tokens: int  # the decodes' weight, against the prefill tokens, in sharing `seconds`
    seconds: float


class Executor(Protocol):
    """Runs the target and the drafter."""

    def execute(self, batch: ScheduledBatch) -> ExecutionResult:
        """Run the batch, append the new tokens to its requests, and advance their KV caches.

        Requests are updated here, and not by the scheduler afterwards, because penalties and stop
        strings make the acceptance of a draft token depend on those accepted just before it.
        """
