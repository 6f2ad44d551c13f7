"""From a target's name to a saved drafter."""

import logging
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from foredraft.core.errors import ForedraftError
from foredraft.core.files import user_path
from foredraft.data.chat import Chat
from foredraft.data.features import FeatureStore
from foredraft.methods.registry import DEFAULT_METHOD, recipe_of
from foredraft.methods.store import Provenance, check_output, save_drafter
from foredraft.targets.interface import Target
from foredraft.targets.source import Placement, TargetSource
from foredraft.train.fit import Fit, batch_tokens
from foredraft.train.options import Training
from foredraft.train.prompts import PromptSupply
from foredraft.train.writer import Writer

log = logging.getLogger(__name__)

_WRITTEN_PROMPTS = 1000  # for --epochs with neither --data nor --limit
_EPOCHS_FOR_STEPS = 3


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    acceptance_length: float  # of the saved drafter, on held-out prompts
    depth: int  # of the chain that gave it
    steps: int
    conversations: int  # trained on
    answer_tokens: int  # in those
    held_out_conversations: int
    skipped: dict[str, int]  # prompts, by reason
    seconds: float


def train_drafter(
    target: str | Path, out: str | Path, *, method: str = DEFAULT_METHOD, **options: Any
) -> TrainResult:
    """Train a drafter for `target`, a folder or a hub id, and save it in the folder `out`.

    `options` are the flags of `foredraft train`, such as `minutes=30` or `data="prompts.jsonl"`.
    """
    start, folder = time.monotonic(), user_path(out)
    placement, run = Placement.take(options), Training.take(options)
    recipe = recipe_of(method, options)
    check_output(folder, run.overwrite)
    source = TargetSource(target, placement)
    taps = recipe.prepare(source)
    chat = Chat(source)
    prompts = PromptSupply(chat, run, source.spec.context)
    deadline = None if run.seconds is None else start + run.seconds

    with ExitStack() as stack:
        # Held-out features keep every bit, so that their replay is exactly decoding.
        held_out = stack.enter_context(closing(_new_store(folder, torch.float32)))
        model = source.load()
        # bf16 rather than fp16, which some models' residual streams overflow.
        dtype = torch.float32 if model.dtype == torch.float32 else torch.bfloat16
        training = stack.enter_context(closing(_new_store(folder, dtype)))

        seconds = None if deadline is None else max(1e-9, deadline - time.monotonic())
        Writer(model, taps, chat.end_tokens, prompts, run, training, held_out).write(
            _prompt_limit(run, model), seconds and seconds * run.write_share
        )
        answers = [token for each in training.conversations for token in each.answer]
        _report_data(run, prompts, training, held_out, len(answers))

        with torch.random.fork_rng(devices=[]):  # the caller's generator is left as it was
            torch.default_generator.manual_seed(run.seed)
            counts = torch.tensor(answers).bincount(minlength=model.spec.vocabulary)
            student = recipe.student(source, model, counts)
        provenance = Provenance(
            method=method,
            taps=taps,
            target=str(target),
            target_fingerprint=source.fingerprint,
            max_trained_length=max(len(each.tokens) for each in training.conversations),
        )

        def save() -> None:
            save_drafter(folder, *student.export(), provenance)

        fit = Fit(student, model, run, training, held_out, save)
        with torch.enable_grad():
            fit.run(deadline)

    return TrainResult(
        folder=folder,
        acceptance_length=fit.best,
        depth=fit.depth,
        steps=fit.steps,
        conversations=len(training.conversations),
        answer_tokens=len(answers),
        held_out_conversations=len(held_out.conversations),
        skipped=dict(prompts.skipped),
        seconds=time.monotonic() - start,
    )


def _new_store(folder: Path, dtype: torch.dtype) -> FeatureStore:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return FeatureStore(folder, dtype)
    except OSError as error:
        raise ForedraftError(
            f"cannot write in --out {folder} ({error.strerror}); give another folder"
        ) from None


def _prompt_limit(run: Training, target: Target) -> int | None:
    if run.limit or run.seconds:
        return run.limit
    if run.steps:
        tokens = run.steps * batch_tokens(run, target.kernels.device)
        return max(8, tokens // (_EPOCHS_FOR_STEPS * run.answer_tokens))
    return None if run.data else _WRITTEN_PROMPTS


def _report_data(
    run: Training,
    prompts: PromptSupply,
    training: FeatureStore,
    held_out: FeatureStore,
    tokens: int,
) -> None:
    skipped = ", ".join(f"{count} {reason}" for reason, count in prompts.skipped.items()) or "none"
    if not (training.conversations and held_out.conversations):
        fix = "raise --minutes" if run.seconds else "give more prompts with --data or --limit"
        raise ForedraftError(f"too few answers were written (prompts skipped: {skipped}); {fix}")
    log.info(
        "Wrote %d answers (%d tokens) to train on and %d to hold out. Prompts skipped: %s.",
        *(len(training.conversations), tokens, len(held_out.conversations), skipped),
    )
