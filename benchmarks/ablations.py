"""What each training choice is worth: one drafter for each, scored on held-out training prompts.

FOLDER has feature sets from `foredraft collect` (see docs/performance.md). Every run gets the same
seconds of one core's time, so several may go side by side. Results are appended to
FOLDER/results.jsonl. A choice that has been started leaves FOLDER/NAME.taken, and is then skipped.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from foredraft import train_drafter
from foredraft.data.features.feature_set import FeatureSet, Manifest
from foredraft.data.features.samples import pack
from foredraft.datagen import clock
from foredraft.methods.training.replay import replay_acceptance
from foredraft.nn.weights import checkpoint_tensors, open_weights
from foredraft.train import trainer
from foredraft.train.plan import Plan

CHOICES = json.loads(Path(__file__).with_suffix(".json").read_text())


def from_target_layer(trainable: Any, plan: Plan) -> None:
    """The last layer's weights, wherever the shapes agree."""
    prefix = f"model.layers.{plan.target_source.spec.layers - 1}."
    theirs = open_weights(
        plan.target_source.spec.name, "target", lambda key: key.startswith(prefix)
    )
    for name, tensor in checkpoint_tensors(trainable.model).items():
        if found := theirs.get(name.replace("layers.0.", prefix)):
            weight = found.read().float()
            tensor.copy_(weight if weight.shape == tensor.shape else weight.repeat(1, 2) / 2)


def trained_head(trainable: Any, _: Plan) -> None:
    head = trainable.model.lm_head
    head.weight = torch.nn.Parameter(head.weight.clone())


def random_head(trainable: Any, plan: Plan) -> None:
    trained_head(trainable, plan)
    trainable.model.lm_head.weight.data.normal_(std=0.02)


STARTS: dict[str, Callable[[Any, Plan], None]] = {
    each.__name__: each for each in (from_target_layer, trained_head, random_head)
}


def acceptance(
    trainable: Any, plan: Plan, folder: Path, more: Callable[[Any], Tensor] | None
) -> float:
    """Of a chain of three. `more` gives tokens that join a conversation's draft vocabulary."""
    manifest = Manifest.read(folder)
    assert manifest
    stored, tokens, passes = FeatureSet(folder, manifest, plan.drafter.aux_layers), 0, 0
    usual = trainable.vocabulary
    for sample in stored.fetch(map(stored.conversation, stored.held_out)):
        batch = pack([sample], torch.device("cpu"))
        if more:
            trainable.vocabulary = torch.cat([usual, more(batch)]).unique()
            trainable.model.lm_head.weight.data = plan.data.embedding_and_head.head(
                trainable.vocabulary
            ).weight
        counts = replay_acceptance(trainable, [batch], 3)
        tokens, passes = tokens + counts[0], passes + counts[1]
    return tokens / passes


def run(target: str, folder: Path, seconds: float, options: dict[str, Any]) -> dict[str, Any]:
    made: list[Any] = []
    start, rows = STARTS.get(options.pop("start", "")), options.pop("rows", None)
    data, widen = folder / options.pop("data", "greedy"), options.pop("prompt_tokens", False)
    new_trainable, new_set = Plan.trainable, FeatureSet.__init__

    def trainable(plan: Plan, counts: Tensor, resumed: Any) -> Any:
        made.extend([new_trainable(plan, counts, resumed), plan])
        if start:
            start(*made)
        return made[0]

    def fewer_rows(stored: FeatureSet, *args: Any) -> None:
        new_set(stored, *args)
        stored.training, stored.held_out = stored.training[:rows], stored.held_out[:1]

    def timed(plan: Plan, counts: Tensor, resumed: Any) -> Any:
        """Loading is left out."""
        result, ticks.start = trainable(plan, counts, resumed), time.process_time()
        return result

    ticks = SimpleNamespace(start=None)
    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(Plan, "trainable", timed),
        mock.patch.object(FeatureSet, "__init__", fewer_rows),
        mock.patch.object(trainer, "_CHECKS", ()),
        mock.patch.object(
            clock.Clock, "now", lambda _: time.process_time() - ticks.start if ticks.start else 0.0
        ),
    ):
        minutes = options.pop("seconds", seconds) / 60
        result = train_drafter(target, out, data=data, minutes=minutes, device="cpu", **options)
    scores = {"acceptance_length": acceptance(*made, folder / "greedy", None)}
    if widen:
        extra = acceptance(*made, folder / "greedy", lambda batch: batch.next_tokens[~batch.mask])
        scores["with_prompt_tokens"] = extra
    return scores | {"steps": result.steps, "answer_tokens": result.answer_tokens}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=CHOICES)
    parser.add_argument("--seconds", type=float, default=100)
    args = parser.parse_args()

    torch.set_num_threads(1)
    for name in args.only:
        try:
            (args.folder / f"{name}.taken").touch(exist_ok=False)
        except FileExistsError:
            continue
        options = dict(CHOICES[name])
        options = {"draft_vocab_size": 8192} | CHOICES.get(options.pop("like", None), {}) | options
        line = json.dumps({"choice": name} | run(args.target, args.folder, args.seconds, options))
        with (args.folder / "results.jsonl").open("a") as file:
            print(line, file=file)
        print(line, flush=True)


if __name__ == "__main__":
    main()
