"""What a training run will do, worked out from its options before any slow work."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foredraft.core.digest import digest_file
from foredraft.core.errors import ForedraftError
from foredraft.core.files import locate, located, user_path
from foredraft.core.hub import HubName
from foredraft.data.remote import is_url
from foredraft.datagen.storage.identity import SERVER
from foredraft.datagen.storage.inputs import drafter_digest
from foredraft.distributed.group import Group
from foredraft.methods.base import TrainableDrafter
from foredraft.methods.checkpoint.files import CONFIG
from foredraft.methods.registry import DEFAULT_METHOD, NATIVE_NAME, method_config_of
from foredraft.targets.source import TargetSource
from foredraft.train.checkpoint import Progress
from foredraft.train.config import RunConfig
from foredraft.train.drafter import choose_drafter
from foredraft.train.engines import check_warm_start, report_engines, report_gguf_target
from foredraft.train.metrics import check_trackers
from foredraft.train.sources.choose import choose_source

# These options are no part of a run's identity, so they may change when it is resumed.
_INCIDENTAL_OPTIONS = {
    "accumulate",
    "compile",
    "disk_gb",
    "dry_run",
    "for_",  # the options that it chooses are in the settings themselves
    "ignore_sanity",
    "max_bad_share",
    "nvtx",
    "overwrite",
    "plan_for",
    "precision",
    "save_steps",
    "track",
    "write_batch_size",
}


class Plan:
    """A run's target, data and drafter, checked against each other. Every rank makes one.

    `settings` and `inputs` together are the run's identity: stored work is continued only if it
    has the same.
    """

    def __init__(self, config: RunConfig, out: Path, world: Group) -> None:
        self.config = config
        self._out = out
        self.parallel_dims = config.parallel.parallel_dims(world)

        # A mistake in the options should not wait for the target, which may need downloading.
        check_trackers(config.training.track)
        source_class = choose_source(config)
        source_class.check_options(config)
        if not config.training.warm_start:
            method_config_of(config.method or DEFAULT_METHOD, config.method_options)

        self.target_source = TargetSource(config.target, config.device)
        if config.training.nvtx and self.target_source.device.type != "cuda":
            raise ForedraftError(
                "--nvtx marks work on a CUDA device, and this run has none; drop it"
            )
        self.batch_tokens = config.batch_tokens(self.target_source.device, self.parallel_dims)
        self.data = source_class(config, self.target_source, self.parallel_dims)
        self.drafter = choose_drafter(config, self.target_source, self.data)
        self.data.select_aux_layers(self.drafter.aux_layers)

    def review_engines(self) -> None:
        """Try a warm start on the engines of `--for`, or with none say which load a new drafter.

        It comes after the quick refusals. Those of `--for` for a new drafter are among them.
        """
        engines = self.config.training.for_
        if self.drafter.warm_start and engines:
            only_plans = self.config.training.dry_run or self.config.training.plan_for
            check_warm_start(self.drafter.warm_start, engines, may_fetch=not only_plans)
        elif not self.drafter.warm_start and not engines:
            report_engines(self.drafter.options, self.target_source)
        report_gguf_target(engines, self.target_source)

    @cached_property
    def commits(self) -> dict[str, str]:
        """The inputs that came from the hub, each as OWNER/REPO@COMMIT."""
        source = self.target_source
        folders = {"target": source.config.folder}
        if len(source.folders) > 1:
            folders["adapter"] = source.folders[0]
        name = self.config.training.warm_start
        if name and name != NATIVE_NAME and not user_path(name).exists():
            folders["warm_start"] = locate(name, [CONFIG], "drafter")
        snapshots = {what: HubName.of_snapshot(folder) for what, folder in folders.items()}
        return {what: str(snapshot) for what, snapshot in snapshots.items() if snapshot}

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The options that decide the result. Paths among them only say where the inputs lay."""
        config = self.config
        settings: dict[str, Any] = {
            "the target": located(config.target),
            "method": self.drafter.method,
        }
        for options in (config.data, config.training, self.drafter.options):
            settings |= options.model_dump(mode="json", exclude=_INCIDENTAL_OPTIONS)
        for name in ("data", "prompts", "warm_start"):
            settings[name] = SERVER if is_url(settings[name]) else located(settings[name])
        if is_url(settings["answers"]):
            settings["answers"] = SERVER
        adapter = config.device.adapter
        settings["dtype"] = config.device.dtype
        settings["processor_kwargs"] = config.device.processor_kwargs
        settings["adapter"] = None if adapter is None else located(str(adapter))
        return settings

    @cached_property
    def inputs(self) -> dict[str, str]:
        """Digests of the target, the data, the warm start and the draft vocabulary."""
        inputs = self.data.digests(self._out)
        name = self.config.training.warm_start
        if self.drafter.warm_start and name != NATIVE_NAME:
            # A run in its warm start's own folder replaces that drafter as it trains.
            if located(name) == str(self._out.resolve()):
                inputs["warm_start"] = "its own folder"
            else:
                inputs["warm_start"] = drafter_digest(self.drafter.warm_start)
        draft_vocab = self.settings.get("draft_vocab")
        if draft_vocab:
            inputs["draft_vocab"] = digest_file(user_path(draft_vocab))
        return inputs

    @property
    def slim(self) -> bool:
        """Whether a new run's drafter gets smaller default sizes.

        A timed run on a CPU has too few steps and tokens for a layer the size of a wide target's.
        """
        return self.config.training.seconds is not None and self.target_source.device.type == "cpu"

    def trainable(self, token_counts: Tensor, resumed: Progress | None) -> TrainableDrafter:
        """The drafter to train, initialised from the run's seed.

        `token_counts`, [vocabulary], counts the tokens of the training answers. A `resumed` run
        keeps the default sizes that it started with.
        """
        embedding_and_head = self.data.embedding_and_head  # loaded before the seed is set
        fits_engines = resumed.fits_engines if resumed else True
        slim = resumed.slim if resumed else self.slim
        with torch.random.fork_rng(devices=[]):  # the caller's generator is left as it was
            torch.default_generator.manual_seed(self.config.data.seed)
            return self.drafter.build(
                self.target_source, embedding_and_head, token_counts, fits_engines, slim
            )
