"""Copying a prefilled request's state out of its slot, and into a slot of another engine.

A snapshot is a dict of tensors. KV transfer stores it under the same keys, so they cannot change:

    cache.N      the N-th KV cache, the target's first: [2, layers, KV heads, tokens, head dim].
                 A latent cache has 1 in place of the 2
    state.N.*    the recurrent state beside that cache, as `StateCache.read` gives it
    taps, final  the aux and final hidden states of the last computed token, each [1, width],
                 which the drafter has not read yet
    carried.N    what the drafter keeps for a slot outside its KV caches
"""

import logging

import torch
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.core.span import HiddenStates
from foredraft.engine.request import Request
from foredraft.engine.spec.proposer import Proposer
from foredraft.nn.kv_cache import PagedKVCache
from foredraft.targets.interface import Target

log = logging.getLogger(__name__)


def take_snapshot(request: Request, target: Target, proposer: Proposer | None) -> dict[str, Tensor]:
    """The state of a request that has just been prefilled. Its slot cannot be used afterwards."""
    snapshot = {}
    if proposer and proposer.drafter:
        # This also brings the drafter's KV caches up to date, so it comes first.
        (last,) = proposer.take_pending_states([request], max_length=1)
        snapshot["taps"] = last.aux_states
        snapshot["final"] = last.final
        for key, tensor in proposer.drafter.carried(request.slot).items():
            snapshot[f"carried.{key}"] = tensor
    for index, cache in enumerate(_caches(target, proposer)):
        snapshot[f"cache.{index}"] = cache.read(request.slot, request.num_computed_tokens)
        if cache.states:
            for name, tensor in cache.states.read(request.slot).items():
                snapshot[f"state.{index}.{name}"] = tensor
    return snapshot


def restore_snapshot(
    snapshot: dict[str, Tensor], request: Request, target: Target, proposer: Proposer | None
) -> None:
    """Fill the request's empty slot, in place of prefilling its prompt."""
    caches = _caches(target, proposer)
    if len(caches) != sum(key.startswith("cache.") for key in snapshot):
        raise ForedraftError("this request was prefilled with another mtp_mode; load the same")
    if not all(cache.can_write(snapshot[f"cache.{index}"]) for index, cache in enumerate(caches)):
        # Release 0.1.0 cached MLA's keys and values expanded.
        log.warning("This request's KV cache has another layout, so its prompt is prefilled again.")
        return
    for index, cache in enumerate(caches):
        cache.write(request.slot, snapshot[f"cache.{index}"])
        if cache.states:
            cache.states.write(request.slot, _with_prefix(snapshot, f"state.{index}."))
    request.num_computed_tokens = request.prompt_length
    if proposer is None:
        return

    place = target.kernels.place
    if proposer.drafter:
        carried = {
            int(key): place(tensor) for key, tensor in _with_prefix(snapshot, "carried.").items()
        }
        proposer.drafter.carry(request.slot, carried)
    no_states = torch.empty(1, 0)  # the lookup alone needs none
    last = HiddenStates(
        aux_states=place(snapshot.get("taps", no_states)),
        final=place(snapshot.get("final", no_states)),
    )
    proposer.adopt(request, last)


def _with_prefix(snapshot: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors whose keys start with `prefix`, by the rest of their keys."""
    return {
        key.removeprefix(prefix): tensor
        for key, tensor in snapshot.items()
        if key.startswith(prefix)
    }


def _caches(target: Target, proposer: Proposer | None) -> list[PagedKVCache]:
    if proposer and proposer.drafter:
        return [*target.caches, *proposer.drafter.caches]
    return list(target.caches)
