"""Writing a drafter for an engine, and proving that what was written is the same drafter."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Unpack

import torch
from pydantic import Field
from torch import Tensor

from foredraft.bench.measure import benchmark
from foredraft.core.errors import ForedraftError
from foredraft.core.files import atomic_folder, check_new_folder, user_path
from foredraft.core.keywords import ExportKeywords
from foredraft.core.python_api import python_api
from foredraft.core.span import HiddenStates
from foredraft.export import card, commands
from foredraft.export.in_target import write_target
from foredraft.export.program import write_program
from foredraft.methods.checkpoint.drafter_checkpoint import ENGINES, DrafterCheckpoint, Package
from foredraft.methods.checkpoint.files import DrafterFiles, Overrides
from foredraft.methods.checkpoint.ownership import seal_card
from foredraft.methods.checkpoint.provenance import provenance_for, target_of
from foredraft.methods.checkpoint.store import open_checkpoint, save_drafter
from foredraft.methods.registry import NATIVE_NAME
from foredraft.nn.batch import Batch
from foredraft.targets.auto_config import auto_config_error
from foredraft.targets.interface import EmbeddingAndHead
from foredraft.targets.source import DeviceConfig, TargetSource

log = logging.getLogger(__name__)

PROGRAM = "torch-export"
_ROWS = 48  # on which logits are compared


class ExportConfig(Overrides):
    """What to write."""

    to: Literal["vllm", "sglang", "trtllm", "speculators", "llamacpp", "torch-export"]
    """The program that will read it."""
    target: str | Path | None = None
    """The model that it drafts for. Default: the one that its files name."""
    yarn_factor: float | None = Field(None, gt=1)
    """Stretch its RoPE this much with YaRN. That changes short texts too, so measure it."""
    yarn_original_length: int | None = Field(None, ge=1)
    """The length that is stretched. Default: the longest that it was trained on."""
    prompts: str | Path | None = None
    """Measure it on these for the model card, which loads the whole target."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the target."""


@dataclass(frozen=True)
class ExportResult:
    folder: Path
    command: str  # that serves or runs it


@python_api
def export_drafter(
    drafter: str | Path, out: str | Path, **keywords: Unpack[ExportKeywords]
) -> ExportResult:
    """Write `drafter` into the new folder `out`. `keywords` are `foredraft export`'s flags."""
    given, folder = ExportConfig.parse(keywords), user_path(out)
    check_new_folder(folder, "--out", [drafter])
    target = target_of(DrafterFiles(drafter, given.set), given.target)
    device_config = DeviceConfig(device="cpu", trust_remote_code=given.trust_remote_code)
    source = TargetSource(target, device_config)
    checkpoint = _stretched(open_checkpoint(drafter, source, given), given)
    ends, made = source.load_embedding_and_head(), provenance_for(checkpoint)
    if (
        made.target_fingerprint
        and source.has_weights
        and made.target_fingerprint != source.fingerprint
    ):
        log.warning("It was trained for %s, whose weights differ from these.", made.target)

    with atomic_folder(folder) as partial, torch.no_grad():
        if given.to == PROGRAM:
            command = write_program(checkpoint, ends, partial, folder)
            measured: tuple[str | Path, str | Path] = target, drafter
        else:
            package = checkpoint.tidied(ends).package(given.to, ends)
            method = str(checkpoint.engine_method)
            command = commands.write(given.to, method, package, str(target), partial, folder)
            if package.in_target:
                write_target(source, package.contents[1], partial)
                source, measured = TargetSource(partial, device_config), (partial, NATIVE_NAME)
            else:
                save_drafter(partial, *package.contents, made)
                measured = target, partial
            _verify(
                checkpoint, open_checkpoint(measured[1], source, Overrides()), package, given, ends
            )
        figures = given.prompts and benchmark(
            *measured,
            given.prompts,
            **card.MEASURED,
            allow_other_target=True,
            trust_remote_code=given.trust_remote_code,
            set=given.set if given.to == PROGRAM else (),
        )
        changed = bool(given.set or given.yarn_factor)
        card.write(partial, checkpoint, made, given.to, command, figures or None, changed)
        seal_card(partial)
    return ExportResult(folder, command)


def _stretched(checkpoint: DrafterCheckpoint, given: ExportConfig) -> DrafterCheckpoint:
    if not given.yarn_factor:
        if given.yarn_original_length:
            raise ForedraftError("--yarn-original-length needs --yarn-factor; add it")
        return checkpoint
    rope = checkpoint.rope
    if rope is None or rope.rope_type != "default":
        raise ForedraftError("this drafter has no plain RoPE of its own; drop --yarn-factor")
    length = given.yarn_original_length or provenance_for(checkpoint).max_trained_length
    if not length:
        raise ForedraftError(
            "its files do not say what it was trained on; add --yarn-original-length"
        )
    fields = {"factor": given.yarn_factor, "original_max_position_embeddings": length}
    return checkpoint.changed(rope=rope.model_copy(update={"rope_type": "yarn", **fields}))


def _verify(
    ours: DrafterCheckpoint,
    read: DrafterCheckpoint,
    package: Package,
    given: ExportConfig,
    ends: EmbeddingAndHead,
) -> None:
    if rejected := auto_config_error(read.files.name, read.files.raw):
        shape, fix = ours.config.shape, "correct its config with --set"
        if shape.width % shape.heads:
            fix = (
                f"train one whose --num-attention-heads divides {shape.width}, as the default does"
            )
        raise ours.unserved(given.to, rejected, fix)
    for difference in read.differences(given.to, ends):
        others = "train one without that, or choose another engine"
        raise ours.unserved(given.to, difference, others)
    if given.to == "speculators":  # which is served by vLLM
        for difference in read.differences("vllm", ends):
            log.warning("In this layout %s misreads it: %s.", ENGINES["vllm"], difference)
    depth = 1 if package.in_target and ours.config != read.config else package.depth
    expected, found = (_logits(each, ends, depth) for each in (ours, read))
    # Back in a target, the weights are rounded as its own were.
    allowed = 0.1 if package.in_target else 1e-4
    same = expected.shape == found.shape and ours.vocabulary.sort().values.equal(read.vocabulary)
    if not same or not (expected - found).norm() <= allowed * expected.norm():
        raise ForedraftError(
            "the written drafter gives other logits, so it was removed; "
            "check the original for weights that are not finite, or report this fault"
        )
    log.info("Reloaded it: its logits are the original's to a depth of %d.", depth)


def _logits(checkpoint: DrafterCheckpoint, ends: EmbeddingAndHead, depth: int) -> Tensor:
    generator, spec = torch.Generator().manual_seed(0), ends.spec
    widths = len(checkpoint.aux_layers) * spec.shape.width, spec.end_widths[1]
    features = HiddenStates(*(torch.randn(_ROWS, width, generator=generator) for width in widths))
    tokens = torch.randint(spec.vocabulary, (_ROWS,), generator=generator)
    batch = Batch(tokens, features, [_ROWS], torch.arange(_ROWS) >= _ROWS - 8)
    trainable = checkpoint.trainable(ends, checkpoint.objective())
    logits = torch.cat([*trainable.logits(trainable.model, batch, depth)], dim=1)
    return logits[..., checkpoint.vocabulary.argsort()].nan_to_num(neginf=0, nan=torch.nan)
