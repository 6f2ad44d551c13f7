"""How many answers the target writes together: as many as pay, and as fit in the free memory."""

import math
from dataclasses import dataclass

import torch

from foredraft.datagen.host_memory import host_memory
from foredraft.datagen.options import DEFAULT_WRITE_BATCH_SIZE, DataConfig
from foredraft.distributed.group import Group
from foredraft.engine.kv_cache_manager import KVCacheManager
from foredraft.kernels.operands import BLOCK
from foredraft.targets.interface import Target

# On the C kernels and a few cores, a pass is bound by arithmetic from 16 to 32 tokens on, so a
# larger batch only takes memory. More cores share the same bandwidth, which moves that point up.
_MIN_BATCH_SIZE_ON_C_KERNELS = 24
_BATCH_SIZE_PER_THREAD = 4
# By default a request is given room for this many answers' worth of tokens. Where prompts are
# longer fewer requests run, which costs nothing, since their prefill fills the passes.
_ANSWERS_PER_REQUEST = 2
_FREE_MEMORY_SHARE = 0.5  # the rest is for a pass's activations, and for other programs
# A request's hidden states are views, which keep those of a whole pass or a shared prefix alive.
_HIDDEN_STATE_COPIES = 2
# Of a hybrid target, for each request: its own, a checkpoint, and a copy while their storage grows.
_RECURRENT_STATE_COPIES = 3


@dataclass(frozen=True)
class WriteBatch:
    """The bounds on the requests that run together. One always runs, however long it is."""

    size: int  # requests
    max_tokens: int | None  # that they may have together once they end. None on an accelerator
    token_bytes: int  # in the KV cache, as hidden states, and as a share of any recurrent state
    lacks_memory: bool = False  # whether `max_tokens` is lower than would pay

    def num_requests(self, length: int) -> int:
        """How many requests run together if each may reach `length` tokens."""
        if self.max_tokens is None:
            return self.size
        return max(1, min(self.size, self.max_tokens // in_whole_blocks(length)))


def choose_write_batch(
    target: Target, options: DataConfig, num_aux_layers: int, world: Group
) -> WriteBatch:
    """Size the batch for a target that is loaded. Every rank must call it, and gets the same."""
    spec = target.spec
    state_width = spec.state_width(num_aux_layers)
    state_bytes = _HIDDEN_STATE_COPIES * state_width * target.kernels.dtype.itemsize
    longest = in_whole_blocks(min(options.max_length, spec.context))
    typical = min(longest, in_whole_blocks(_ANSWERS_PER_REQUEST * options.answer_tokens))
    recurrent_bytes = _RECURRENT_STATE_COPIES * KVCacheManager(target).state_bytes
    own_token_bytes = round(_kv_bytes_per_token(target) + recurrent_bytes / typical) + state_bytes
    token_bytes = max(world.all_gather_object(own_token_bytes))
    size = options.write_batch_size or min(world.all_gather_object(_size_that_pays(target)))
    if target.kernels.device.type != "cpu":
        return WriteBatch(size, None, token_bytes)

    memory = host_memory(world)
    fix = "lower --answer-tokens, or use a smaller or quantised target"
    memory.require(typical * token_bytes, "writing one answer", fix)
    affordable = int(_FREE_MEMORY_SHARE * memory.free / token_bytes)
    wanted = size * longest if options.write_batch_size else max(longest, size * typical)
    return WriteBatch(
        # Short requests would fit in `max_tokens`, but each has a whole recurrent state.
        size=min(size, max(1, affordable // typical)) if recurrent_bytes else size,
        max_tokens=min(wanted, affordable),
        token_bytes=token_bytes,
        lacks_memory=affordable < size * typical,
    )


def in_whole_blocks(num_tokens: int) -> int:
    """The entries of the KV cache that a text of this length holds."""
    return math.ceil(num_tokens / BLOCK) * BLOCK


def _size_that_pays(target: Target) -> int:
    if not target.exact:  # PyTorch's own time for each pass is spread over more tokens
        return DEFAULT_WRITE_BATCH_SIZE
    size = max(_MIN_BATCH_SIZE_ON_C_KERNELS, _BATCH_SIZE_PER_THREAD * torch.get_num_threads())
    return min(size, DEFAULT_WRITE_BATCH_SIZE)


def _kv_bytes_per_token(target: Target) -> float:
    if target.caches:
        return KVCacheManager(target).token_bytes
    shape = target.spec.shape  # transformers holds the cache, so this is an estimate
    return 2 * target.spec.layers * shape.kv_heads * shape.head_dim * target.kernels.dtype.itemsize
