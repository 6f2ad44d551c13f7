"""`foredraft export`: write a drafter for an engine, check it, and add a model card."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Unpack

import torch
from pydantic import Field

from foredraft.bench.measure import benchmark
from foredraft.core.errors import ForedraftError
from foredraft.core.files import check_new_folder, user_path
from foredraft.core.keywords import ExportKeywords
from foredraft.core.python_api import python_api
from foredraft.core.threads import MAX_THREADS, set_threads
from foredraft.export.card import BENCHMARK_DEPTH, write_card
from foredraft.export.commands import converting_command, serving_command
from foredraft.export.gguf_file import write_gguf
from foredraft.export.in_target import write_target
from foredraft.export.program import write_program
from foredraft.export.staging import staging_folder
from foredraft.export.verify import verify_export
from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint
from foredraft.methods.checkpoint.files import DrafterFiles, Overrides
from foredraft.methods.checkpoint.llama_cpp import GGUF_FILE
from foredraft.methods.checkpoint.ownership import seal_card
from foredraft.methods.checkpoint.provenance import Provenance, provenance_for, target_of
from foredraft.methods.checkpoint.store import open_checkpoint, save_drafter
from foredraft.methods.registry import NATIVE_NAME
from foredraft.targets.interface import EmbeddingAndHead
from foredraft.targets.source import DeviceConfig, TargetSource

log = logging.getLogger(__name__)

TORCH_EXPORT = "torch-export"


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
    threads: int | None = Field(None, ge=1, le=MAX_THREADS)
    """CPU threads. Default: OMP_NUM_THREADS, or one for each physical core."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the target."""


@dataclass(frozen=True)
class ExportResult:
    """Where an export was written, and the shell command that serves or runs it."""

    folder: Path
    command: str


@dataclass(frozen=True)
class _Staged:
    """An export that is in its staging folder, and the names by which foredraft loads it there."""

    command: str
    target: str | Path
    drafter: str | Path
    overrides: tuple[str, ...] = ()  # the --set pairs that `drafter`'s files do not hold


@python_api
def export_drafter(
    drafter: str | Path, out: str | Path, **keywords: Unpack[ExportKeywords]
) -> ExportResult:
    """Write `drafter` into the new folder `out`. `keywords` are `foredraft export`'s flags."""
    return _export(drafter, user_path(out), ExportConfig.parse(keywords))


def _export(drafter: str | Path, folder: Path, config: ExportConfig) -> ExportResult:
    set_threads(config.threads)
    check_new_folder(folder, "--out", [drafter])
    target_name = target_of(DrafterFiles(drafter, config.set), config.target)
    source = _open_target(target_name, config)
    if source.is_gguf and config.to == "speculators":
        raise ForedraftError(
            f"speculators reads the target's safetensors, and {target_name} is a GGUF file; "
            "name those with --target"
        )
    checkpoint = _with_yarn(open_checkpoint(drafter, source, config), config)
    target = source.load_embedding_and_head()
    provenance = provenance_for(checkpoint)
    _warn_of_other_target(provenance, source)

    with staging_folder(folder) as staging, torch.no_grad():
        if config.to == TORCH_EXPORT:
            command = write_program(checkpoint, target, staging=staging, folder=folder)
            # foredraft does not decode with a program, so the original stands in for it.
            staged = _Staged(command, target_name, drafter, overrides=config.set)
        else:
            staged = _write_for_engine(checkpoint, target, config, staging=staging, folder=folder)
        write_card(
            staging,
            checkpoint,
            provenance,
            engine=config.to,
            command=staged.command,
            benchmark_report=_benchmark(staged, config),
            config_changed=bool(config.set or config.yarn_factor),
        )
        seal_card(staging)
    return ExportResult(folder, staged.command)


def _open_target(name: str | Path, config: ExportConfig) -> TargetSource:
    device_config = DeviceConfig(device="cpu", trust_remote_code=config.trust_remote_code)
    return TargetSource(name, device_config)


def _with_yarn(checkpoint: DrafterCheckpoint, config: ExportConfig) -> DrafterCheckpoint:
    """The checkpoint with its RoPE stretched by --yarn-factor, if that was given."""
    if not config.yarn_factor:
        if config.yarn_original_length:
            raise ForedraftError("--yarn-original-length needs --yarn-factor; add it")
        return checkpoint
    rope = checkpoint.rope
    if rope is None or rope.rope_type != "default":
        raise ForedraftError("this drafter has no plain RoPE of its own; drop --yarn-factor")
    length = config.yarn_original_length or provenance_for(checkpoint).max_trained_length
    if not length:
        raise ForedraftError(
            "its files do not say what it was trained on; add --yarn-original-length"
        )
    yarn = {
        "rope_type": "yarn",
        "factor": config.yarn_factor,
        "original_max_position_embeddings": length,
    }
    return checkpoint.changed(rope=rope.model_copy(update=yarn))


def _warn_of_other_target(provenance: Provenance, source: TargetSource) -> None:
    # The fingerprint would download any shards that are missing, and export does not need them.
    if not provenance.target_fingerprint or not source.has_weights:
        return
    if provenance.has_other_target(source):
        log.warning("It was trained for %s, whose weights differ from these.", provenance.target)


def _write_for_engine(
    checkpoint: DrafterCheckpoint,
    target: EmbeddingAndHead,
    config: ExportConfig,
    *,
    staging: Path,
    folder: Path,
) -> _Staged:
    """Write the files that the engine loads into `staging`, then reload and verify them."""
    source = checkpoint.source
    package = checkpoint.tidied(target).package(config.to, target)
    command = serving_command(
        config.to,
        str(checkpoint.engine_method),
        package,
        source=source,
        staging=staging,
        folder=folder,
    )
    drafter_config, tensors = package.contents
    if package.in_target:
        write_target(source, tensors, staging)
        staged = _Staged(command, target=staging, drafter=NATIVE_NAME)
        source = _open_target(staging, config)
    else:
        save_drafter(staging, drafter_config, tensors, provenance_for(checkpoint))
        staged = _Staged(command, target=source.spec.name, drafter=staging)
    reloaded = open_checkpoint(staged.drafter, source, Overrides())
    verify_export(checkpoint, reloaded, engine=config.to, package=package, target=target)
    if config.to != "llamacpp" or package.in_target:
        return staged
    gguf_contents = reloaded.as_gguf(target)
    if gguf_contents is None:  # a plug-in's method
        return replace(staged, command=f"{converting_command(source, folder)}\n{command}")
    write_gguf(staging / GGUF_FILE, gguf_contents, source)
    return staged


def _benchmark(staged: _Staged, config: ExportConfig) -> dict[str, Any] | None:
    """The `bench` report for the model card, if --prompts was given."""
    if not config.prompts:
        return None
    return benchmark(
        staged.target,
        staged.drafter,
        config.prompts,
        depth=BENCHMARK_DEPTH,
        width=1,
        suffix=False,
        allow_other_target=True,
        trust_remote_code=config.trust_remote_code,
        set=staged.overrides,
    )
