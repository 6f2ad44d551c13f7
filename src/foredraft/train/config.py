"""All the options of one training run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from foredraft.core.files import user_path
from foredraft.datagen.options import DataConfig, ParallelConfig
from foredraft.distributed.parallel_dims import ParallelDims
from foredraft.targets.source import DeviceConfig
from foredraft.train.options import TrainingConfig

# The default size of a micro-batch, in tokens.
_CPU_MICRO_BATCH_TOKENS = 512
GPU_MICRO_BATCH_TOKENS = 8192


@dataclass(frozen=True)
class RunConfig:
    """A run's options, sorted into the classes that own them."""

    target: str  # a folder or a hub id
    device: DeviceConfig
    data: DataConfig
    training: TrainingConfig
    parallel: ParallelConfig
    method: str | None  # None if it was not given
    method_options: dict[str, Any]  # all the rest, which is parsed once the method is known

    @classmethod
    def parse(cls, target: str, options: Mapping[str, Any]) -> Self:
        remaining = dict(options)
        return cls(
            target=target,
            device=DeviceConfig.take(remaining),
            data=DataConfig.take(remaining),
            training=TrainingConfig.take(remaining),
            parallel=ParallelConfig.take(remaining),
            method=remaining.pop("method", None),
            method_options=remaining,
        )

    @property
    def data_folder(self) -> Path | None:
        """The folder that `--data` names, if it names one."""
        name = self.data.data
        return user_path(name) if name and user_path(name).is_dir() else None

    def batch_tokens(self, device: torch.device, parallel_dims: ParallelDims) -> int:
        """The tokens in one optimiser step, over all ranks and micro-batches."""
        if self.training.batch_tokens:
            return self.training.batch_tokens
        micro_batch = _CPU_MICRO_BATCH_TOKENS if device.type == "cpu" else GPU_MICRO_BATCH_TOKENS
        return micro_batch * self.training.accumulate * parallel_dims.drafter_data_parallel.size
