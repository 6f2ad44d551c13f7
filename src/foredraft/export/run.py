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
from foredraft.core.hub import HubName
from foredraft.core.keywords import ExportKeywords
from foredraft.core.python_api import python_api
from foredraft.core.threads import MAX_THREADS, set_threads
from foredraft.export.card import BENCHMARK_DEPTH, Card, license_of
from foredraft.export.commands import Serving
from foredraft.export.gguf_file import write_gguf
from foredraft.export.in_target import write_target
from foredraft.export.names import Place, parse_base_model, public_provenance
from foredraft.export.program import program_command, write_program
from foredraft.export.push import Destination
from foredraft.export.staging import staging_folder
from foredraft.export.verify import verify_export
from foredraft.methods.checkpoint.drafter_checkpoint import ENGINES, DrafterCheckpoint
from foredraft.methods.checkpoint.files import DrafterFiles, Overrides
from foredraft.methods.checkpoint.llama_cpp import GGUF_FILE
from foredraft.methods.checkpoint.ownership import seal_card
from foredraft.methods.checkpoint.provenance import Provenance, provenance_for, target_of
from foredraft.methods.checkpoint.serving import write_trtllm_file
from foredraft.methods.checkpoint.store import open_checkpoint, save_drafter
from foredraft.methods.registry import NATIVE_NAME
from foredraft.targets.interface import EmbeddingAndHead
from foredraft.targets.source import DeviceConfig, TargetSource

log = logging.getLogger(__name__)

TORCH_EXPORT = "torch-export"
# With --push and no --prompts, a target up to this size is loaded to measure the drafter.
_MAX_BYTES_MEASURED_UNASKED = 8e9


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
    push: str | None = Field(None, json_schema_extra={"metavar": "OWNER/REPO"})
    """Also upload it to this repository on the Hugging Face Hub."""
    public: bool = False
    """Let anyone see a repository that --push makes."""
    base_model: str | None = Field(None, json_schema_extra={"metavar": "OWNER/REPO"})
    """The hub id of a target that is a local copy. The export's files then name that."""
    license: str | None = None
    """The hub's name of the card's licence, such as mit. Default: the target's."""
    threads: int | None = Field(None, ge=1, le=MAX_THREADS)
    """CPU threads. Default: OMP_NUM_THREADS, or one for each physical core."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the target."""


@dataclass(frozen=True)
class ExportResult:
    """Where an export was written, and the shell command that serves or runs it."""

    folder: Path
    command: str
    url: str | None = None  # of the repository that it was pushed to


@dataclass(frozen=True)
class _Staged:
    """An export that is in its staging folder, and the names by which foredraft loads it there."""

    serving: Serving | None  # None for a program, which no engine serves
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
    base_model = parse_base_model(config.base_model)
    destination = _destination(config)
    source = _open_target(target_of(DrafterFiles(drafter, config.set), config.target), config)
    if source.is_gguf and config.to not in ("llamacpp", TORCH_EXPORT):
        raise ForedraftError(
            f"{ENGINES[config.to]} reads the target's safetensors, and {source.spec.name} is a "
            "GGUF file; name those with --target"
        )
    checkpoint = _with_yarn(open_checkpoint(drafter, source, config), config)
    target = source.load_embedding_and_head()
    saved = provenance_for(checkpoint)
    _warn_of_other_target(saved, source)
    public_target = Place.public(source, base_model)
    base_model = base_model or public_target.hub
    provenance = public_provenance(saved, source, public_target)
    licence = {"license": config.license} if config.license else license_of(source, base_model)
    if destination:
        _warn_of_bare_card(base_model, licence)
    if config.to == "speculators" and not public_target.is_plain_hub_id:
        log.warning(
            "These files name the target %s, which the speculators library takes for a hub id's "
            "main branch or a path in the working folder. vLLM's command below is not affected. "
            "--base-model names another.",
            _verifier_name(provenance),
        )

    with staging_folder(folder) as staging, torch.no_grad():
        if config.to == TORCH_EXPORT:
            write_program(checkpoint, target, staging)
            # foredraft does not decode with a program, so the original stands in for it.
            staged = _Staged(None, source.spec.name, drafter, overrides=config.set)
        else:
            staged = _write_for_engine(checkpoint, target, provenance, config, staging)
        published = Place(HubName(config.push)) if config.push else Place(None, ".")
        card = Card(
            engine=config.to,
            command=_command(staged, checkpoint, public_target, published),
            target=public_target,
            base_model=base_model,
            license=licence,
            is_pushed=destination is not None,
            benchmark_report=_benchmark(staged, source, config),
            config_changed=bool(config.set or config.yarn_factor),
        )
        card.write(staging, checkpoint, provenance)
        seal_card(staging)
    command = _command(staged, checkpoint, Place.local(source), Place(None, str(folder.resolve())))
    if "convert_hf_to_gguf.py" in command:
        log.info("Run these in llama.cpp's source folder, which has convert_hf_to_gguf.py.")
    url = destination.upload(folder) if destination else None
    return ExportResult(folder, command, url)


def _destination(config: ExportConfig) -> Destination | None:
    if config.push is None:
        if config.public:
            raise ForedraftError("--public needs --push; add it")
        return None
    destination = Destination(config.push, config.public)
    destination.check()
    return destination


def _warn_of_bare_card(base_model: HubName | None, licence: dict[str, str]) -> None:
    if base_model is None:
        log.warning("The target is a local one, so the card has no base model; see --base-model.")
    if not licence:
        log.warning("The target's licence was not found, so the card has none; see --license.")


def _verifier_name(provenance: Provenance) -> str:
    """The target's name in speculators' layout, which has no place for a revision."""
    return provenance.target.partition("@")[0]


def _command(staged: _Staged, checkpoint: DrafterCheckpoint, target: Place, export: Place) -> str:
    if staged.serving is None:
        return program_command(checkpoint, Path(export.path))
    return staged.serving.commands(target, export)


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
    provenance: Provenance,
    config: ExportConfig,
    staging: Path,
) -> _Staged:
    """Write the files that the engine loads into `staging`, then reload and verify them."""
    source = checkpoint.source
    package = checkpoint.tidied(target).package(config.to, target)
    serving = Serving(
        engine=config.to,
        method=str(checkpoint.engine_method),
        depth=package.depth,
        in_target=package.in_target,
        runs_remote_code=source.config.remote,
    )
    if config.to == "trtllm":
        drafter = None if package.in_target else "."
        write_trtllm_file(staging, serving.method, package.depth, drafter, package.trtllm)
    drafter_config, tensors = package.contents
    if package.in_target:
        write_target(source, tensors, staging)
        staged = _Staged(serving, target=staging, drafter=NATIVE_NAME)
        source = _open_target(staging, config)
    else:
        if config.to == "speculators":
            verifier = drafter_config["speculators_config"]["verifier"]
            verifier["name_or_path"] = _verifier_name(provenance)
        save_drafter(staging, drafter_config, tensors, provenance)
        staged = _Staged(serving, target=source.spec.name, drafter=staging)
    reloaded = open_checkpoint(staged.drafter, source, Overrides())
    verify_export(checkpoint, reloaded, engine=config.to, package=package, target=target)
    if config.to != "llamacpp" or package.in_target:
        return staged
    gguf_contents = reloaded.as_gguf(target)
    if gguf_contents is not None:
        write_gguf(staging / GGUF_FILE, gguf_contents, source)
        return staged
    if source.is_gguf:
        raise ForedraftError(
            "llama.cpp's converter writes this method's GGUF file, and reads the target's "
            "safetensors; name those with --target"
        )
    return replace(staged, serving=replace(serving, needs_converting=True))


def _benchmark(
    staged: _Staged, source: TargetSource, config: ExportConfig
) -> dict[str, Any] | None:
    """The `bench` report for the model card. A card that is pushed gets one if that is cheap."""
    if not config.prompts:
        if not config.push:
            return None
        if not source.has_weights or source.weight_bytes > _MAX_BYTES_MEASURED_UNASKED:
            log.info("For acceptance by category in the card, add --prompts.")
            return None
        log.info("Measuring it for the card on the built-in prompts; --prompts gives others.")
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
