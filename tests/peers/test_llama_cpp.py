"""Exports in the real llama.cpp, whose debug log has each draft token's best candidates."""

import os
import re
import subprocess

import families
import pytest
import tiny
import tiny_gguf
import torch

from foredraft import export_drafter
from foredraft.data.features.samples import pack

PROGRAM = os.environ.get("FOREDRAFT_LLAMA_SPECULATIVE")
pytestmark = pytest.mark.skipif(not PROGRAM, reason="set FOREDRAFT_LLAMA_SPECULATIVE to run this")

PROMPT = "Why is the sky blue, and why is the sea?"
EAGLE3 = {"fc_norm": False, "taps": (1, 2, 3)}
DFLASH = {"method": "dflash", "layers": 2, "taps": (1, 3), "draft_vocab_size": tiny.VOCABULARY}
YARN = {
    "rope_parameters": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16}
}
CASES = {
    "eagle3": ("llama", EAGLE3),
    "eagle3 with norms": ("qwen3", EAGLE3 | {"norm_before_fc": True, "norm_before_residual": True}),
    "narrow eagle3 with yarn": ("llama", EAGLE3 | YARN | {"hidden_size": 32}),
    "eagle3 for a hybrid": ("qwen3_5_text", EAGLE3),
    "dflash": ("llama", DFLASH),
    "dflash with a window and yarn": ("qwen3", DFLASH | YARN | {"sliding_window": 9}),
    "dflash with partial rope": (
        "llama",
        DFLASH | {"rope_parameters": {"partial_rotary_factor": 0.5}},
    ),
    "dflash for a hybrid": ("qwen3_5_text", DFLASH),
    "dspark": (
        "llama",
        DFLASH | {"markov_rank": 4, "confidence_head": True, "draft_vocab_size": 200},
    ),
}
CANDIDATE = re.compile(r"draft candidate +\d, pos +\d+: +(\d+) \( *([\d.]+)\)")
SHOWN = 3  # candidates for each draft token, with probabilities among the best ten


@pytest.mark.parametrize(("family", "options"), CASES.values(), ids=CASES)
@torch.no_grad()
def test_llama_cpp_drafts_our_tokens_with_our_probabilities(family, options, tmp_path):
    sizes = tiny_gguf.SMALL | {"num_hidden_layers": 4}
    if family == "qwen3_5_text":
        rope = {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5, "rope_theta": 1e4}
        sizes |= families.QWEN35 | {"rope_parameters": rope | {"mrope_interleaved": True}}
    original = tiny_gguf.make_original(tmp_path / "original", family, **sizes)
    merges = {"tokenizer.ggml.merges": ["Ā ā"]}  # llama.cpp wants one, and no text has this
    tiny_gguf.convert(original, tmp_path / "target.gguf", "F32", metadata=merges)
    target = tiny.load_target(original, device="cpu", kernels="torch")
    trainable = tiny.make_trainable(target, **options)
    folder = tiny.save_trainable(trainable, target, tmp_path / "d")
    _, *flags = (
        export_drafter(folder, tmp_path / "out", to="llamacpp").command.splitlines()[1].split()
    )

    command = [PROGRAM, *flags, "-p", PROMPT, "-n", "8", "-c", "256", "--temp", "0", "-lv", "5"]
    run = subprocess.run([*command, "-fa", "off", "-t", "1"], capture_output=True, cwd=tmp_path)
    log = run.stderr.decode(errors="replace")
    assert run.returncode == 0, log[-2000:]
    depth = int(flags[-1])
    first_draft = [(int(token), float(prob)) for token, prob in CANDIDATE.findall(log)]
    tokens, probs = zip(*first_draft[: depth * SHOWN], strict=True)

    prompt = tiny.byte_tokenizer().encode(PROMPT)
    text = [*prompt, *tokens[::SHOWN]]
    mask = [index >= len(prompt) - 1 for index in range(len(text))]
    batch = pack([tiny.sample_of(target, trainable.aux_layers, text, mask)], torch.device("cpu"))
    best = next(trainable.logits(trainable.model, batch, depth))[:, 0].topk(10)
    assert trainable.vocabulary[best.indices[:, :SHOWN]].flatten().tolist() == list(tokens)
    expected = best.values.softmax(1)[:, :SHOWN].flatten()
    torch.testing.assert_close(torch.tensor(probs), expected, atol=4e-3, rtol=0)
