"""DFlash 2 against its definition, from the saved files and transformers' Qwen3 layers."""

import json

import families
import gguf
import pytest
import steered
import tiny
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import Qwen3Config, Qwen3Model

from foredraft import DrafterModel, Engine, ForedraftError, diagnose, export_drafter, train_drafter
from foredraft.core.draft_node import DraftNode
from foredraft.core.span import Span
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.methods.registry import method_config_of
from foredraft.nn import losses
from foredraft.targets.source import DeviceConfig, TargetSource

OPTIONS = {"method": "dflash2", "layers": 2, "taps": (1, 3), "draft_vocab_size": None}
OPTIONS |= {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 5, "selector_top_k": 6}
PREDECESSORS = "candidate_selector.predecessor_codebook"
SUCCESSORS = "candidate_selector.successor_codebook"


def random_trainable(target, **options):
    trainable = tiny.make_trainable(target, **OPTIONS | options)
    for name, parameter in trainable.model.named_parameters():
        if "base_kernel" in name:
            parameter.data.normal_(0, 0.6)
    return trainable


def saved(target, folder, **options):
    return tiny.save_trainable(random_trainable(target, **options), target, folder)


def edit_section(folder, **changes):
    section = json.loads((folder / "config.json").read_text())["dflash_config"]
    tiny.edit_json(folder / "config.json", dflash_config=section | changes)


class Definition:
    """The logits after a text and a path, one position and one tap at a time."""

    def __init__(self, folder, target_folder):
        config = json.loads((folder / "config.json").read_text())
        self.settings = config["dflash_config"]
        self.weights = load_file(folder / "model.safetensors")
        self.target = tiny.reference(target_folder)
        self.qwen = Qwen3Model(Qwen3Config(**config, attn_implementation="eager"))
        self.qwen.load_state_dict(self.weights, strict=False)

    def convolve(self, name, side, x, normed):
        bases = self.weights[f"{name}.base_kernel"]
        terms = normed @ self.weights[f"{name}.kernel_projection.weight"].T
        terms = terms.repeat_interleave(self.settings["conv_group_size"], 1).view(-1, *bases.shape)
        out = torch.zeros_like(x)
        for at in range(len(x)):
            for back in range(min(at + 1, bases.shape[1])):
                out[at] += (bases[side, back] + terms[at, side, back]) * x[at - back]
        return out

    def block(self, text):
        settings, weights = self.settings, self.weights
        states = self.target(torch.tensor([text[:-1] or text]), output_hidden_states=True)
        aux = torch.cat([states.hidden_states[n + 1][0] for n in settings["target_layer_ids"]], 1)
        context = F.rms_norm(
            aux @ weights["fc.weight"].T, [56], weights["hidden_norm.weight"], 1e-6
        )
        tokens = [text[-1]] + [settings["mask_token_id"]] * (settings["block_size"] - 1)
        x = self.target.get_input_embeddings().weight[tokens]
        size = len(context) + len(x)
        rope = self.qwen.rotary_emb(x, torch.arange(size)[None])
        for index, layer in enumerate(self.qwen.layers):
            name, normed = f"layers.{index}.attention_conv", layer.input_layernorm(x)
            both = torch.cat([context, self.convolve(name, 0, normed, normed)])[None]
            mixed = layer.self_attn(both, rope, torch.zeros(1, 1, size, size))[0][0, len(context) :]
            x = x + self.convolve(name, 1, mixed, normed)
            name, normed = f"layers.{index}.mlp_conv", layer.post_attention_layernorm(x)
            x = x + self.convolve(
                name, 1, layer.mlp(self.convolve(name, 0, normed, normed)), normed
            )
        return self.qwen.norm(x)[1:]

    def __call__(self, text, path):
        state = self.block(text)[len(path)]
        unary = self.target.lm_head.weight @ state * self.settings.get("output_multiplier", 1)
        if cap := self.settings.get("final_logit_softcapping"):
            unary = cap * (unary / cap).tanh()
        gate = self.weights["candidate_selector.hidden_projection.weight"] @ state
        context = self.weights[PREDECESSORS][(text + path)[-1]] * gate
        logits = torch.full_like(unary, -torch.inf)
        for token in unary.topk(self.settings["selector_top_k"]).indices:
            logits[token] = unary[token] + context @ self.weights[SUCCESSORS][token]
        return logits


@pytest.mark.parametrize(
    ("family", "stated"),
    [
        ("llama", {}),
        ("gemma2", {"output_multiplier": 0.5, "final_logit_softcapping": 9.0}),  # its cap is 30
        ("granite", {}),  # it divides its logits by 4
    ],
)
def test_it_decodes_exactly_with_the_defined_logits(family, stated, tmp_path):
    folder = families.make(family, tmp_path / "target")
    tiny.remove_end_tokens(folder)
    drafter = saved(tiny.load_target(folder), tmp_path / "d", mask_token_id=3)
    edit_section(drafter, **stated)
    reference = Definition(drafter, folder)
    steered.assert_decodes_exactly(folder, drafter, reference, forks=True, batches=True)


@pytest.mark.parametrize("size", [None, 200])
def test_a_new_one_starts_at_the_targets_scale_and_decodes_as_trained(size, tmp_path):
    folder = families.make("granite", tmp_path / "target")
    source = TargetSource(folder, DeviceConfig(device="cpu"))
    target = source.load()
    options = method_config_of("dflash2", {"taps": (1, 3), "draft_vocab_size": size})
    new = options.trainable(source, target, torch.rand(tiny.VOCABULARY))
    states = torch.randn(1, 5, 56)
    logits = new.project(new.model, new.model.norm(states), torch.arange(5)[None])[0]
    expected = target.logits(target.final_norm(states[0]))[:, new.vocabulary]
    torch.testing.assert_close(logits.topk(16), expected.topk(16), atol=1e-3, rtol=1e-3)

    trainable = random_trainable(target, draft_vocab_size=size)
    drafter = tiny.save_trainable(trainable, target, tmp_path / "d")
    tiny.assert_decodes_as_trained(trainable, open_drafter(drafter, source, 0).load(target), target)


def test_the_loss_and_its_gradients_are_the_plain_formulas(target, monkeypatch):
    monkeypatch.setattr(losses, "chunk_size", lambda _: 1 << 12)
    plain = {"anchor_share": 1, "weighting": "decay", "loss_decay": 1, "feature_loss": 0}
    trainable = random_trainable(target, loss="hard", selector_loss=0.7, **plain)
    model, batch = trainable.model, tiny.packed(target, (1, 3))
    selector = model.candidate_selector

    states = trainable.unroll(model, batch, 3)
    rows, valid = batch.teachers(batch.scored, 3)
    terms = []
    for state, row in zip(states[valid], rows[valid], strict=True):
        previous, true = batch.next_tokens[row - 1 : row + 1].tolist()
        unary = target.head(torch.arange(tiny.VOCABULARY)).weight @ state
        tokens = unary.topk(6).indices.tolist()
        tokens = tokens if true in tokens else [*tokens[:-1], true]
        context = selector.layer["predecessor_codebook"][previous] * selector.hidden_projection(
            state
        )
        scores = unary[tokens] + selector.layer["successor_codebook"][tokens] @ context
        terms.append(-unary.log_softmax(0)[true] - 0.7 * scores.log_softmax(0)[tokens.index(true)])
    found = [
        [loss, *torch.autograd.grad(loss, list(model.parameters()))]
        for loss in (trainable.loss(batch, 0.0), torch.stack(terms).mean())
    ]
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_a_nodes_confidence_is_the_heads_probability_of_its_candidates(target_folder, tmp_path):
    source = TargetSource(target_folder, DeviceConfig(device="cpu"))
    target = source.load()
    definition = Definition(saved(target, tmp_path), target_folder)
    drafter = open_drafter(tmp_path, source, False).load(target)
    text = list(range(20, 31))
    root = DraftNode(0, text[-1])
    drafter.observe_and_expand(
        {0: Span.cut(text, 0, tiny.features_of(target, text, (1, 3)))}, [root]
    )
    probs = definition.target.lm_head(definition.block(text)[0]).softmax(0)
    assert root.confidence == pytest.approx(float(probs.topk(6).values.sum()), rel=1e-3)


@torch.no_grad()
def test_as_a_transformers_model_it_walks_the_greedy_path(target, target_folder, tmp_path):
    definition = Definition(saved(target, tmp_path), target_folder)
    text = list(range(20, 31))
    states = definition.target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    logits = DrafterModel.from_pretrained(tmp_path)(torch.tensor([text[1:]]), states).logits[0]
    path = logits.argmax(1).tolist()
    expected = torch.stack([definition(text, path[:depth]) for depth in range(3)])
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)


def test_a_tree_wider_than_its_candidates_changes_no_token(target, target_folder, plain, tmp_path):
    engine = Engine.load(target_folder, saved(target, tmp_path), device="cpu")
    expected = plain.generate("hi", max_new_tokens=9).token_ids
    assert engine.generate("hi", max_new_tokens=9, depth=2, width=9).token_ids == expected


def test_a_grammar_that_bars_every_candidate_gives_no_nan(
    target, target_folder, tmp_path, monkeypatch
):
    engine = Engine.load(target_folder, saved(target, tmp_path, selector_top_k=1), device="cpu")
    kernels, seen = engine._runner.target.kernels, []
    top_k = kernels.top_k
    monkeypatch.setattr(kernels, "top_k", lambda *given: seen.append(top_k(*given)) or seen[-1])
    text = engine.generate("hi", regex="[ab]{6}", depth=2, width=2).text
    assert len(text) == 6 and set(text) <= {"a", "b"}
    assert seen and all(row[0] == 1 for _, probs in seen for row in probs)


def test_each_engine_gets_its_layout(target, tmp_path):
    folder = saved(target, tmp_path / "d")
    sizes = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 5, "selector_top_k": 6}
    out = {to: export_drafter(folder, tmp_path / to, to=to) for to in ("vllm", "speculators")}
    vllm, theirs = (json.loads((each.folder / "config.json").read_text()) for each in out.values())
    assert vllm["architectures"] == theirs["architectures"] == ["DFlash2DraftModel"]
    assert vllm["dflash_config"].items() >= sizes.items() and '"dflash"' in out["vllm"].command
    assert theirs.items() >= (sizes | {"speculators_model_type": "dflash2"}).items()

    edit_section(folder, output_multiplier=0.5)
    with pytest.raises(ForedraftError, match="neither scales nor caps"):
        export_drafter(folder, tmp_path / "scaled", to="speculators")
    export_drafter(folder, tmp_path / "gguf", to="llamacpp")
    reader = gguf.GGUFReader(tmp_path / "gguf" / "drafter.gguf")
    for key, value in (sizes | {"logit_scale": 0.5}).items():
        assert reader.fields[f"dflash.{key}"].contents() == value
    written = {each.name: torch.tensor(each.data) for each in reader.tensors}
    weights = load_file(folder / "model.safetensors")
    for ours, name in {
        PREDECESSORS: "selector_predecessor.weight",
        SUCCESSORS: "selector_successor.weight",
        "layers.1.attention_conv.base_kernel": "blk.1.attn_conv_base",
        "layers.1.mlp_conv.kernel_projection.weight": "blk.1.ffn_conv_proj.weight",
    }.items():
        assert written[name].equal(weights[ours])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"conv_group_size": 5}, "conv_group_size 5 does not divide the width, 56"),
        ({"conv_kernel_size": 5}, "conv_kernel_size 5 exceeds the block of 4"),
        ({"selector_top_k": 250, "draft_vocab_size": 200}, "selector_top_k 250 exceeds the 200"),
    ],
)
def test_sizes_that_cannot_work_are_refused(changes, message, target, target_folder, tmp_path):
    edit_section(saved(target, tmp_path / "d"), **changes)
    with pytest.raises(ForedraftError, match=message):
        Engine.load(target_folder, tmp_path / "d")
    with pytest.raises(ForedraftError, match=message.split(" ", 2)[2]):
        train_drafter(target_folder, tmp_path / "new", method="dflash2", **changes)


def test_doctor_repairs_a_wrong_tap_and_architecture(target_folder, tmp_path):
    prompts = [f"hi {n}" for n in range(4)]
    (tmp_path / "prompts.txt").write_text("\n".join([*prompts, "spare"]))
    options = {"method": "dflash2", "steps": 30, "answer_tokens": 24, "anchor_share": 1}
    options |= {"taps": (3,), "data": tmp_path / "prompts.txt"}
    folder = tiny.overfit(target_folder, tmp_path / "d", **options)
    healthy = json.loads((folder / "config.json").read_text())
    edit_section(folder, target_layer_ids=[0])
    tiny.edit_json(folder / "config.json", architectures=["DFlashDraftModel"], target_layer_ids=[0])

    fixed = tmp_path / "fixed"
    report = diagnose(target_folder, folder, prompts, max_new_tokens=24, fix=fixed, device="cpu")
    assert {each["setting"] for each in report["findings"]} == {"architectures", "taps"}
    assert report["fixed_acceptance_length"] > report["acceptance_length"]
    assert "only under the architecture DFlash2DraftModel" in report["engines"]["vllm"][0]
    assert json.loads((fixed / "config.json").read_text()) == healthy


def test_doctor_tries_the_targets_own_cap(tmp_path):
    source = TargetSource(families.make("gemma2", tmp_path / "t"), DeviceConfig(device="cpu"))
    target = source.load_embedding_and_head()
    checkpoint = open_drafter(saved(target, tmp_path / "d"), source, False)
    (change,) = checkpoint.hypotheses(target)[-1].readings.values()
    assert change(checkpoint).config.final_logit_softcapping == pytest.approx(30)
