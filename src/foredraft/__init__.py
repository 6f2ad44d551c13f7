"""Train a drafter for a Hugging Face language model, and decode faster with the same output."""

from foredraft.bench.measure import benchmark
from foredraft.core.errors import ForedraftError
from foredraft.engine.engine import Completion, Engine
from foredraft.train.collect import CollectResult, collect_features
from foredraft.train.run import TrainResult, train_drafter

__all__ = [
    "CollectResult",
    "Completion",
    "Engine",
    "ForedraftError",
    "TrainResult",
    "benchmark",
    "collect_features",
    "train_drafter",
]
