"""Small runs and feature sets in the working folder, and ways to stop or damage them."""

import json
import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from foredraft import ForedraftError, collect_features, train_drafter
from foredraft.data.features.feature_set import FeatureSet, Manifest
from foredraft.datagen import fill
from foredraft.train import learner

ROWS = {"data": "rows.jsonl", "answer_tokens": 4, "write_batch_size": 1, "device": "cpu"}
RUN = {"steps": 6, "batch_tokens": 16, "device": "cpu"}


def write_rows(word, count=6, path="rows.jsonl"):
    rows = ({"prompt": f"{word} {number}"} for number in range(count))
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def train(out="out", target="model", **options):
    return train_drafter(target, out, **RUN | ROWS | options)


def train_on(features="set", out="out", target="model", **options):
    return train_drafter(target, out, data=features, **RUN | options)


def collect(out="set", target="model", **options):
    return collect_features(target, out, **ROWS | options)


def tokens_in(folder):
    stored = FeatureSet(Path(folder), Manifest.read(Path(folder)))
    return [stored.conversation(index).tokens for index in range(len(stored.lengths))]


def samples_in(folder):
    features = FeatureSet(Path(folder), Manifest.read(Path(folder)))
    samples = features.fetch(map(features.conversation, range(features.written)))
    return [
        (torch.tensor(each.conversation.tokens), each.features.aux_states, each.features.final)
        for each in samples
    ]


def contents(folder):
    """Each file's bytes, by its path within the folder."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


@contextmanager
def counting(owner, name, stop_at=None):
    """Yields a list with an entry for each call of a method. One call may press Ctrl-C."""
    method, calls = getattr(owner, name), []

    def counted(*arguments):
        calls.append(name)
        if len(calls) == stop_at:
            os.kill(os.getpid(), signal.SIGINT)
        return method(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, counted)
        yield calls


def counting_steps():
    return counting(learner.Learner, "update")


def counting_rows():
    return counting(fill._Shards, "add")


@contextmanager
def stopped_after_steps(count):
    with counting(learner.Learner, "update", count), pytest.raises(KeyboardInterrupt):
        yield


@contextmanager
def stopped_after_rows(count):
    with counting(fill._Shards, "add", count), pytest.raises(KeyboardInterrupt):
        yield


@contextmanager
def refused(message, folder):
    """The block fails with one line, and leaves the folder as it was."""
    before = contents(folder)
    with pytest.raises(ForedraftError, match=message) as caught:
        yield
    assert "\n" not in str(caught.value)
    assert contents(folder) == before


def edit_safetensors(path, change):
    """`change` gets the tensors and the metadata."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors, metadata)
    save_file(tensors, path, metadata=metadata)
