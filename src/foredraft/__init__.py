"""Train a drafter for a Hugging Face language model, and decode faster with the same output."""

import importlib
from typing import TYPE_CHECKING, Any

from foredraft import aliases

if TYPE_CHECKING:
    from foredraft.bench.measure import benchmark
    from foredraft.core.errors import ForedraftError
    from foredraft.datagen.collect import CollectResult, collect_features
    from foredraft.doctor.run import diagnose
    from foredraft.engine.engine import Completion, Engine
    from foredraft.export.pretrained import DrafterModel, register_auto_classes
    from foredraft.export.run import ExportResult, export_drafter
    from foredraft.train.run import TrainResult, train_drafter

__all__ = [
    "CollectResult",
    "Completion",
    "DrafterModel",
    "Engine",
    "ExportResult",
    "ForedraftError",
    "TrainResult",
    "benchmark",
    "collect_features",
    "diagnose",
    "export_drafter",
    "register_auto_classes",
    "train_drafter",
]

# Each is imported at its first use, since PyTorch and transformers take seconds.
_MODULES = {
    "bench.measure": ("benchmark",),
    "core.errors": ("ForedraftError",),
    "doctor.run": ("diagnose",),
    "engine.engine": ("Completion", "Engine"),
    "export.pretrained": ("DrafterModel", "register_auto_classes"),
    "export.run": ("ExportResult", "export_drafter"),
    "datagen.collect": ("CollectResult", "collect_features"),
    "train.run": ("TrainResult", "train_drafter"),
}

aliases.install()


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
