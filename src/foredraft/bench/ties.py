"""Telling a rounding tie from a fault, where a drafter's output differs from plain decoding's."""

from contextlib import closing

import torch

from foredraft.data.grammar.constraint import Constraint
from foredraft.engine.core import EngineCore, run_to_completion
from foredraft.engine.request import Request
from foredraft.engine.runner import Runner

_LAST_PLACES = 4  # units in the last place of the largest logit by which two passes may differ
_LEAST_ROUNDING = 1e-4  # fp32 sums in another order differ by more than their last places


@torch.inference_mode()
def is_tie(runner: Runner, plain: Request, drafted: Request) -> bool:
    """Whether rounding could have swapped the two tokens at the first difference."""
    target = runner.target
    sampler = plain.sampler
    if target.exact:
        return False
    pairs = enumerate(zip(plain.tokens, drafted.tokens, strict=False))
    position = next((at for at, (a, b) in pairs if a != b), None)
    if position is None:
        return False

    start = plain.tokens[:position]
    probe = Request(start, position + 1, sampler, frozenset(), hidden_states=[], media=plain.media)
    with closing(EngineCore.without_drafter(target, 1, kv_manager=runner.kv_manager)) as core:
        run_to_completion(core, [probe])
    assert probe.hidden_states
    logits = target.logits(probe.hidden_states[-1].final[-1:])[0].float()
    if plain.penalties:
        logits = plain.penalties.apply(logits, start, plain.prompt_length)
    # A last place can tip an activation to the next 8-bit level.
    coarsest = torch.bfloat16 if target.kernels.bits else target.kernels.dtype
    rounding = _LAST_PLACES * torch.finfo(coarsest).eps * float(logits.abs().max())
    rounding = max(rounding, _LEAST_ROUNDING)
    if constraint := _constraint_after(runner, plain, start[plain.prompt_length :]):
        logits = constraint.apply(logits)

    def wins_if_favoured(token: int) -> bool:
        nudged = logits.clone()
        nudged[token] += rounding
        return sampler.sample(nudged, position) == token

    tokens = plain.tokens[position], drafted.tokens[position]
    if all(map(wins_if_favoured, tokens)):
        return True
    # A token at the edge of top-k or top-p may lose only by dropping out of the filter.
    winner = sampler.sample(logits, position)
    logits[winner] -= rounding
    return {winner, sampler.sample(logits, position)} == set(tokens)


def _constraint_after(runner: Runner, request: Request, tokens: list[int]) -> Constraint | None:
    rules = request.rules
    if rules is None:
        return None
    matcher = runner.setup.replies.compiler.matcher(rules.grammar) if rules.grammar else None
    constraint: Constraint | None = Constraint(rules, matcher)
    for token in tokens:
        constraint = constraint and constraint.after(token)
    return constraint
