"""The engines' own code judges our exports. `make engine-check` installs them and runs this."""

import json
import os
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import families
import pytest
import tiny
import tiny_gguf
import torch
from gemma_assistants import CLUSTERED, make_assistant
from peers.engines import llama_cpp
from peers.engines.judges import Judge

from foredraft import Engine, ForedraftError, export_drafter, train_drafter
from foredraft.core.draft_node import DraftNode
from foredraft.core.span import Span
from foredraft.data.features.sglang_stream import check_sglang
from foredraft.datagen.collector import Collector

pytestmark = pytest.mark.skipif(
    not os.environ.get("FOREDRAFT_ENGINES"), reason="run `make engine-check`"
)

ENGINES = ["vllm", "sglang", "speculators", "llamacpp"]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 8, "head_dim": 32}
MROPE = {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
# Qwen3.5 and GLM-4.5 have a head count that does not divide their width, and partial RoPE.
TARGETS = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_5_text": families.QWEN35
    | {"hidden_size": 80, "num_attention_heads": 6, "head_dim": 32}
    | {"layer_types": families.HYBRID * 2, "rope_parameters": MROPE | {"rope_theta": 1e4}},
    "gemma4_text": families.GEMMA4
    | {"layer_types": families.WINDOWED["layer_types"] * 2, "global_head_dim": 64},
    "glm4_moe": families.MIXTURE
    | {"num_attention_heads": 6, "n_routed_experts": 4, "moe_intermediate_size": 32},
}
REFUSED = {
    *(("glm4_moe", method, engine) for method in ("eagle3", "dflash") for engine in ENGINES),
    ("qwen2", "eagle3", "llamacpp"),
    ("qwen2", "dflash", "llamacpp"),
    ("qwen2", "dflash", "sglang"),
} - {("glm4_moe", "eagle3", "sglang")}

EAGLE3 = {"fc_norm": False, "taps": (1, 4, 6)}
DFLASH = {"method": "dflash", "layers": 2, "taps": (1, 5), "draft_vocab_size": tiny.VOCABULARY}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
PARTIAL = {"partial_rotary_factor": 0.5}
PROPORTIONAL = PARTIAL | {"rope_type": "proportional"}
OPTIONS = {
    "norm_before_fc": EAGLE3 | {"norm_before_fc": True},
    "norm_before_residual": EAGLE3 | {"norm_before_residual": True},
    "norm_output": EAGLE3 | {"norm_output": True},
    "two layers, four taps": EAGLE3 | {"layers": 2, "taps": (1, 3, 5, 7)},
    "narrow": EAGLE3 | {"hidden_size": 32},
    "whole vocabulary": EAGLE3 | {"draft_vocab_size": tiny.VOCABULARY},
    "first and last layer": EAGLE3 | {"taps": (0, 4, 8)},
    "window": EAGLE3 | {"sliding_window": 9},
    "yarn": EAGLE3 | {"rope_parameters": YARN},
    "partial rope": EAGLE3 | {"rope_parameters": PARTIAL},
    "proportional rope": EAGLE3 | {"rope_parameters": PROPORTIONAL},
    "dflash, draft vocabulary": DFLASH | {"draft_vocab_size": 200},
    "dflash, last layer": DFLASH | {"taps": (1, 8)},
    "dflash, window": DFLASH | {"sliding_window": 9},
    "dflash, yarn": DFLASH | {"rope_parameters": YARN},
    "dflash, partial rope": DFLASH | {"rope_parameters": PARTIAL},
    "dflash, proportional rope": DFLASH | {"rope_parameters": PROPORTIONAL},
}


@pytest.fixture(scope="module")
def target_of(tmp_path_factory):
    @cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        tiny_gguf.make_original(folder, family, **SIZES | TARGETS[family])
        if family == "qwen3_5_text":  # published configs have this key, and SGLang needs it
            tiny.edit_json(folder / "config.json", full_attention_interval=2)
        return folder, tiny.load_target(folder, kernels="torch")

    return make


@pytest.fixture(scope="module")
def judge_of(tmp_path_factory):
    judges = {}

    def start(engine):
        if engine not in judges:
            judges[engine] = Judge(engine, tmp_path_factory.mktemp(engine) / "log")
        return judges[engine]

    yield start
    for judge in judges.values():
        judge.close()


@pytest.fixture
def check(target_of, judge_of, tmp_path):
    def run(engine, drafter, family):
        folder, target = target_of(family)
        if engine == "llamacpp":
            return llama_cpp.assert_drafts_as_we_do(drafter, folder, tmp_path)
        command = export_drafter(drafter, tmp_path / "out", to=engine).command
        if engine == "speculators":  # its layout is served by vLLM
            judge_of("vllm").assert_agrees(command, drafter, target, tmp_path / "served")
        return judge_of(engine).assert_agrees(command, drafter, target, tmp_path / "case")

    return run


def roughen(tensors):
    """Two steps leave attention almost even and the norms at one, which would hide faults."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            tensor.normal_(float("norm" in name), 0.2, generator=generator)


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
@pytest.mark.parametrize("family", TARGETS)
@pytest.mark.parametrize("engine", ENGINES)
def test_a_run_for_an_engine_is_refused_at_once_or_works_there(
    engine, family, method, target_of, check, prompts_file, tmp_path, monkeypatch
):
    folder, _ = target_of(family)
    options = {"method": method, "for_": engine, "data": prompts_file, "answer_tokens": 4}
    if (family, method, engine) in REFUSED:
        monkeypatch.delattr(Collector, "target")
        with pytest.raises(ForedraftError, match="takes no hidden states"):
            train_drafter(folder, tmp_path / "drafter", **options)
        return
    drafter = train_drafter(folder, tmp_path / "drafter", steps=2, device="cpu", **options).folder
    tiny.edit_tensors(drafter, roughen)
    check(engine, drafter, family)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("engine", ENGINES)
def test_an_export_is_refused_or_works_there(engine, options, target_of, check, tmp_path):
    _, target = target_of("llama")
    drafter = tiny.save_trainable(tiny.make_trainable(target, **options), target, tmp_path / "d")
    try:
        export_drafter(drafter, tmp_path / "trial", to=engine)
    except ForedraftError as refusal:
        pytest.skip(f"refused: {refusal}")
    check(engine, drafter, "llama")


@pytest.mark.parametrize("scales", [{}, {"output_multiplier": 0.5, "final_logit_softcapping": 3}])
@pytest.mark.parametrize("engine", ["vllm", "sglang", "speculators"])
def test_a_dflash2_works_there(engine, scales, target_of, check, tmp_path):
    if scales and engine == "speculators":
        pytest.skip("refused: it neither scales nor caps the logits")
    _, target = target_of("llama")
    options = DFLASH | {"method": "dflash2", "conv_kernel_size": 3, "selector_top_k": 6}
    drafter = tiny.save_trainable(tiny.make_trainable(target, **options), target, tmp_path / "d")
    tiny.edit_tensors(drafter, roughen)
    section = json.loads((drafter / "config.json").read_text())["dflash_config"]
    tiny.edit_json(drafter / "config.json", dflash_config=section | scales)
    check(engine, drafter, "llama")


@torch.no_grad()
def test_vllm_runs_gemmas_assistant(target_of, judge_of, tmp_path):
    """It is given our position for the queries, which is one past the one that it would choose.

    Its window has one key fewer than transformers' and ours, so we run the same weights with less.
    """
    folder, _ = target_of("gemma4_text")
    heads = {"head_dim": 32, "global_head_dim": 64}
    assistant = make_assistant(tmp_path / "d", heads, backbone_hidden_size=64, **CLUSTERED)
    command = export_drafter(assistant, tmp_path / "out", to="vllm", target=folder).command
    text = list(range(20, 40))
    seen = tiny.reference(folder).model(torch.tensor([text[:-1]]), return_shared_kv_states=True)
    inputs = {"tokens": torch.tensor([text[-1], 5, 6]), "position": torch.tensor([len(text) - 1])}
    inputs |= {"final": seen.last_hidden_state[0, -1:], **seen.shared_kv_states}
    theirs = judge_of("vllm").run(command, inputs, tmp_path / "case")
    assert theirs["layers"] == [4, 4, 5]  # the last two of its eight have no keys

    heads["sliding_window"] = families.GEMMA4["sliding_window"] - 1
    narrower = make_assistant(tmp_path / "narrower", heads, backbone_hidden_size=64, **CLUSTERED)
    runner = Engine.load(folder, narrower, device="cpu")._runner
    runner.drafter.observe({0: Span.cut(text, 0, tiny.features_of(runner.target, text, ()))})
    state = None
    for depth, token in enumerate(inputs["tokens"].tolist()):
        node = DraftNode(0, token, depth, given=state)
        ours, their_best = (
            runner.drafter.expand([node])[0].topk(20),
            theirs["logits"][depth].topk(20),
        )
        torch.testing.assert_close(ours, their_best, atol=1e-3, rtol=1e-3)
        state = node.state


def test_llama_cpp_runs_a_dflash2(target_of, tmp_path):
    """It is half-trained on the prompt, so that some draft tokens are accepted and some are not."""
    folder, _ = target_of("llama")
    ids = tiny.byte_tokenizer().encode(llama_cpp.PROMPT)
    rows = (json.dumps({"prompt": ids[start:]}) for start in range(8))
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    options = DFLASH | {"method": "dflash2", "for_": "llamacpp", "steps": 25, "answer_tokens": 100}
    drafter = tiny.overfit(folder, tmp_path / "d", data=tmp_path / "rows.jsonl", **options)
    llama_cpp.assert_accepts_as_we_do(drafter, folder, tmp_path)


def test_llama_cpp_runs_a_dspark(target_of, check, tmp_path):
    _, target = target_of("llama")
    options = DFLASH | {"markov_rank": 4, "confidence_head": True, "draft_vocab_size": 200}
    drafter = tiny.save_trainable(tiny.make_trainable(target, **options), target, tmp_path / "d")
    check("llamacpp", drafter, "llama")


@pytest.mark.parametrize("options", [EAGLE3, DFLASH], ids=["eagle3", "dflash"])
@pytest.mark.parametrize("engine", ["vllm", "sglang", "speculators"])
def test_the_check_notices_another_rope(engine, options, target_of, judge_of, tmp_path):
    _, target = target_of("llama")
    drafter = tiny.save_trainable(tiny.make_trainable(target, **options), target, tmp_path / "d")
    exported = export_drafter(drafter, tmp_path / "out", to=engine, set="rope_theta=5000")
    with pytest.raises(AssertionError, match="not close"):
        judge_of(engine).assert_agrees(exported.command, drafter, target, tmp_path / "case")


@pytest.mark.parametrize(("engine", "layers"), [("vllm", [2, 16, 29, 32]), ("sglang", [2, 16, 29])])
def test_the_manuals_command_for_a_stream_of_hidden_states(engine, layers, judge_of, tmp_path):
    folder = tiny_gguf.make_original(tmp_path / "model", **SIZES | {"num_hidden_layers": 32})
    manual = (Path(__file__).parents[3] / "docs/training.md").read_text()
    (command,) = (line for line in manual.splitlines() if line.startswith(f"{engine} serve"))
    result = judge_of(engine).run(command.replace("$MODEL", str(folder)), {}, tmp_path / "case")
    assert result["aux_layers"] == layers
    if engine == "sglang":
        server = SimpleNamespace(call=lambda *_: result["settings"], url="")
        check_sglang(server, tiny.load_target(folder).spec, tuple(layers), needs_final_state=False)
