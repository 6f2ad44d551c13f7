"""An export in the real llama.cpp, whose debug log has each draft token's best candidates."""

import os
import re
import subprocess

import pytest
import tiny
import tiny_gguf
import torch
from peers.engines.judges import reference

from foredraft import Engine, export_drafter
from foredraft.data.features.samples import pack
from foredraft.data.readers.prompts import as_examples
from foredraft.engine.config import DecodingConfig
from foredraft.methods.checkpoint.files import Overrides
from foredraft.methods.checkpoint.store import open_checkpoint
from foredraft.targets.source import DeviceConfig, TargetSource

PROMPT = "Why is the sky blue, and why is the sea?"
CANDIDATE = re.compile(r"draft candidate +\d, pos +\d+: +(\d+) \( *([\d.]+)\)")
SHOWN = 3  # candidates for each draft token, with probabilities among the best ten


def _run(drafter, original, folder, new_tokens):
    """Its log, and the flags that export printed."""
    program = os.environ.get("FOREDRAFT_LLAMA_SPECULATIVE")
    if not program:
        pytest.skip("set FOREDRAFT_LLAMA_SPECULATIVE to run this")
    merges = {"tokenizer.ggml.merges": ["Ā ā"]}  # llama.cpp wants one, and no text has this
    tiny_gguf.convert(original, folder / "target.gguf", "F32", metadata=merges)
    exported = export_drafter(drafter, folder / "out", to="llamacpp")
    _, *flags = exported.command.splitlines()[1].split()

    command = [
        program,
        *flags,
        "-p",
        PROMPT,
        "-n",
        str(new_tokens),
        "-c",
        "256",
        "--temp",
        "0",
        "-lv",
        "5",
    ]
    command += ["-ctk", "f32", "-ctv", "f32", "-ctkd", "f32", "-ctvd", "f32"]
    run = subprocess.run([*command, "-fa", "off", "-t", "1"], capture_output=True, cwd=folder)
    log = run.stderr.decode(errors="replace")
    assert run.returncode == 0, log[-2000:]
    return log, flags


def assert_accepts_as_we_do(drafter, original, folder):
    """For DFlash 2, whose candidates it does not log: each pass must accept as many tokens."""
    log, _ = _run(drafter, original, folder, new_tokens=80)
    first, *theirs = (int(count) for count in re.findall(r"accepted (\d)/3 draft", log))
    # Its first pass drafts from the prompt's last token, so ours starts where that one ended.
    engine = Engine.load(original, drafter, device="cpu")
    prompt = tiny.byte_tokenizer().encode(PROMPT)
    prompt += engine.generate(prompt, max_new_tokens=8).token_ids[:first]
    options = DecodingConfig(depth=3, width=1, suffix=False, max_new_tokens=100)
    requests = engine._runner.setup.requests(as_examples([prompt]), options)
    (request,) = engine._runner.run(requests, options)
    assert [each.accepted for each in request.passes[:20]] == theirs[:20]
    assert len(set(theirs[:20])) > 2


@torch.no_grad()
def assert_drafts_as_we_do(drafter, original, folder):
    """It must draft our tokens, with our probabilities. `original` is the target's folder."""
    log, flags = _run(drafter, original, folder, new_tokens=8)
    depth = int(flags[-1])
    first_draft = [(int(token), float(prob)) for token, prob in CANDIDATE.findall(log)]
    tokens, probs = zip(*first_draft[: depth * SHOWN], strict=True)

    source = TargetSource(original, DeviceConfig(device="cpu", kernels="torch"))
    target = source.load()
    checkpoint = open_checkpoint(drafter, source, Overrides())
    trainable = reference(checkpoint, target)
    prompt = tiny.byte_tokenizer().encode(PROMPT)
    text = [*prompt, *tokens[::SHOWN]]
    mask = [index >= len(prompt) - 1 for index in range(len(text))]
    batch = pack([tiny.sample_of(target, checkpoint.aux_layers, text, mask)], torch.device("cpu"))
    best = next(trainable.logits(trainable.model, batch, depth))[:, 0].topk(10)
    assert trainable.vocabulary[best.indices[:, :SHOWN]].flatten().tolist() == list(tokens)
    expected = best.values.softmax(1)[:, :SHOWN].flatten()
    torch.testing.assert_close(torch.tensor(probs), expected, atol=4e-3, rtol=0)
