"""Checking that an export, read back from its files, is the drafter that was exported."""

import logging

import torch
from torch import Tensor

from foredraft.core.errors import ForedraftError
from foredraft.core.span import HiddenStates
from foredraft.methods.checkpoint.drafter_checkpoint import ENGINES, DrafterCheckpoint, Package
from foredraft.methods.checkpoint.engine_targets import target_obstacle
from foredraft.nn.batch import Batch
from foredraft.targets.auto_config import auto_config_error
from foredraft.targets.interface import EmbeddingAndHead

log = logging.getLogger(__name__)

# Logits are compared at the last `_SCORED_TOKENS` of one random text of `_TEXT_TOKENS`.
_TEXT_TOKENS = 48
_SCORED_TOKENS = 8
# The largest error in the logits, relative to their norm. Modules that go back into a target are
# rounded to the precision of its own, which may be FP8, so they are allowed more.
_TOLERANCE = 1e-4
_IN_TARGET_TOLERANCE = 0.1


def verify_export(
    original: DrafterCheckpoint,
    reloaded: DrafterCheckpoint,
    *,
    engine: str,
    package: Package,
    target: EmbeddingAndHead,
) -> None:
    """Raise unless `engine` would read the files as we do, and they give the original's logits."""
    _check_config_opens(original, reloaded, engine)
    _check_engine_agrees(original, reloaded, engine, target)
    _check_engine_taps_target(original, engine)
    _check_logits(original, reloaded, package, target)


def _check_config_opens(
    original: DrafterCheckpoint, reloaded: DrafterCheckpoint, engine: str
) -> None:
    """Every engine starts by opening the config with transformers' `AutoConfig`."""
    error = auto_config_error(reloaded.files.name, reloaded.files.raw)
    if error is None:
        return
    shape = original.config.shape
    if shape.width % shape.heads != 0:
        fix = f"train one whose --num-attention-heads divides {shape.width}, as the default does"
    else:
        fix = "correct its config with --set"
    raise original.unserved(engine, error, fix)


def _check_engine_agrees(
    original: DrafterCheckpoint, reloaded: DrafterCheckpoint, engine: str, target: EmbeddingAndHead
) -> None:
    differences = reloaded.differences(engine, target)
    if differences:
        fix = "train one without that, or choose another engine"
        raise original.unserved(engine, differences[0], fix)
    if engine == "speculators":  # its layout is served by vLLM
        for difference in reloaded.differences("vllm", target):
            log.warning("In this layout %s misreads it: %s.", ENGINES["vllm"], difference)


def _check_engine_taps_target(checkpoint: DrafterCheckpoint, engine: str) -> None:
    method = str(checkpoint.engine_method)
    obstacle = target_obstacle(engine, method, checkpoint.source.spec, checkpoint.aux_layers)
    if obstacle:
        fix = "choose another engine"
        if obstacle.fix:
            fix += f", or train again and {obstacle.fix}"
        raise checkpoint.unserved(engine, obstacle.reason, fix)


def _check_logits(
    original: DrafterCheckpoint,
    reloaded: DrafterCheckpoint,
    package: Package,
    target: EmbeddingAndHead,
) -> None:
    depth = package.depth
    if package.in_target and original.config != reloaded.config:
        depth = 1  # the target has more MTP modules than were trained, so deeper steps differ
    tolerance = _IN_TARGET_TOLERANCE if package.in_target else _TOLERANCE
    expected = _logits_on_random_text(original, target, depth)
    found = _logits_on_random_text(reloaded, target, depth)
    matches = (
        expected.shape == found.shape
        and original.vocabulary.sort().values.equal(reloaded.vocabulary)
        and (expected - found).norm() <= tolerance * expected.norm()  # false if any is NaN
    )
    if not matches:
        raise ForedraftError(
            "the written drafter gives other logits, so it was removed; "
            "check the original for weights that are not finite, or report this fault"
        )
    log.info("Reloaded it: its logits are the original's to a depth of %d.", depth)


def _logits_on_random_text(
    checkpoint: DrafterCheckpoint, target: EmbeddingAndHead, depth: int
) -> Tensor:
    """Logits [depth, scored tokens, Vd] on fixed random inputs, with columns in token id order."""
    spec = target.spec
    generator = torch.Generator().manual_seed(0)
    aux_width = len(checkpoint.aux_layers) * spec.shape.width
    aux_states = torch.randn(_TEXT_TOKENS, aux_width, generator=generator)
    final_states = torch.randn(_TEXT_TOKENS, spec.end_widths[1], generator=generator)
    tokens = torch.randint(spec.vocabulary, (_TEXT_TOKENS,), generator=generator)
    is_scored = torch.arange(_TEXT_TOKENS) >= _TEXT_TOKENS - _SCORED_TOKENS
    batch = Batch(tokens, HiddenStates(aux_states, final_states), [_TEXT_TOKENS], is_scored)

    trainable = checkpoint.trainable(target, checkpoint.objective())
    logits = torch.cat(list(trainable.logits(trainable.model, batch, depth)), dim=1)
    # A logit of -inf would make the difference NaN. A NaN is kept, so that it fails the check.
    return logits[..., checkpoint.vocabulary.argsort()].nan_to_num(neginf=0, nan=torch.nan)
