"""Having an engine's own classes run an export, and comparing their logits with ours."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch

from foredraft.data.features.samples import pack
from foredraft.methods.checkpoint.files import Overrides
from foredraft.methods.checkpoint.store import open_checkpoint
from foredraft.targets.source import DeviceConfig, TargetSource

LENGTH = 24  # of the text, which is more than any case's sliding window
# The targets whose classes need no kernel but attention's, so that the engine can run them too.
RUNS_ON_A_CPU = ("llama", "qwen2", "qwen3")


def reference(checkpoint, target):
    """Our drafter. Engines leave the target's soft cap off its head, which changes no ranking."""
    trainable = checkpoint.trainable(target, checkpoint.objective())
    trainable._head = replace(trainable._head, cap=None)
    return trainable


class Judge:
    """One engine's script, which stays up between cases since importing an engine is slow."""

    def __init__(self, engine, log):
        folder = os.environ.get("FOREDRAFT_ENGINES")
        if not folder:
            pytest.skip("run `make engine-check`")
        self.log = log
        script = Path(__file__).with_name(f"in_{engine}.py")
        command = [Path(folder) / engine / "bin" / "python", script]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with log.open("w") as stderr:
            self.process = subprocess.Popen(command, **pipes, stderr=stderr, text=True)

    def close(self):
        self.process.communicate()

    def run(self, command, inputs, folder):
        """What the engine gives for these inputs, once it has been started by `command`."""
        folder.mkdir()
        (folder / "command").write_text(command)
        torch.save(inputs, folder / "inputs.pt")
        print(folder, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline(), self.log.read_text()[-3000:]
        assert not (folder / "error").exists(), (folder / "error").read_text()[-3000:]
        return torch.load(folder / "result.pt")

    @torch.no_grad()
    def assert_agrees(self, command, drafter, target, folder):
        """The engine must read the same aux layers, and give `drafter`'s logits."""
        source = TargetSource(target.spec.name, DeviceConfig(device="cpu"))
        ours = open_checkpoint(drafter, source, Overrides())
        generator = torch.Generator().manual_seed(0)
        text = torch.randint(4, tiny.VOCABULARY, (LENGTH + 3,), generator=generator)
        is_answer = [index >= LENGTH for index in range(len(text))]
        sample = tiny.sample_of(target, ours.aux_layers, text.tolist(), is_answer)
        aux_states = sample.features.aux_states[:LENGTH]
        inputs = {"tokens": text[1:-2], "draft_tokens": text[-2:], "aux_states": aux_states}
        if target.spec.family in RUNS_ON_A_CPU:
            inputs["target_tokens"] = text[:LENGTH]
        theirs = self.run(command, inputs, folder)

        assert theirs["aux_layers"] == list(ours.aux_layers)
        if "aux_states" in theirs:
            torch.testing.assert_close(theirs["aux_states"], aux_states, atol=1e-3, rtol=1e-3)
        trainable = reference(ours, target)
        logits = theirs["logits"]  # [depth, the target's vocabulary]
        batch = pack([sample], torch.device("cpu"))
        expected = torch.full_like(logits, -torch.inf)
        drafted = next(trainable.logits(trainable.model, batch, len(logits)))[:, 0]
        expected[:, trainable.vocabulary.long()] = drafted
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)
