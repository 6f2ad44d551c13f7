"""A target's own MTP weights, against transformers."""

import copy

import families
import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from foredraft import Engine, ForedraftError, export_drafter, train_drafter
from foredraft.core.draft_node import DraftNode
from foredraft.core.layout import causal_layout
from foredraft.core.span import Span
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.methods.mtp.native import find_native
from foredraft.methods.registry import MethodOptions, method_config_of
from foredraft.targets.source import DeviceConfig, TargetSource

PROMPT = list(range(10, 31))
CLOSE = {"atol": 1e-3, "rtol": 1e-3}


def own_parts(names):
    """Random weights for a module's two input norms, its projection and its final norm."""
    weights = {}
    for name, shape in zip(names, [(56,), (56,), (56, 112), (56,)], strict=True):
        mean = 1 if len(shape) == 1 else 0
        weights[f"{name}.weight"] = mean + 0.3 * torch.randn(shape)
    return weights


def deepseek(folder, modules):
    """The modules' layers are those past the fourth of a deeper model."""
    families.make("deepseek-v3", folder, num_hidden_layers=4 + modules)
    parts = [own_parts(["enorm", "hnorm", "eh_proj", "shared_head.norm"]) for _ in range(modules)]

    def add(tensors):
        for n, own in enumerate(parts):
            own["shared_head.head.weight"] = tensors["lm_head.weight"].clone()
            tensors.update({f"model.layers.{4 + n}.{name}": t for name, t in own.items()})

    tiny.edit_tensors(folder, add)
    config = {"num_hidden_layers": 4, "num_nextn_predict_layers": modules}
    tiny.edit_json(folder / "config.json", drop=["num_mtp_layers"], **config)
    return folder


def qwen_layout(folder, like):
    """The module's layer is a changed copy of the target's layer `like`."""
    own = own_parts(["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"])

    def add(tensors):
        layer = {
            k.partition(f".layers.{like}.")[2]: t
            for k, t in tensors.items()
            if f".layers.{like}." in k
        }
        tensors.update({f"mtp.layers.0.{name}": 0.9 * t for name, t in layer.items()})
        tensors.update({f"mtp.{name}": t for name, t in own.items()})

    tiny.edit_tensors(folder, add)
    return own


def native_logits(folder, tokens, path, mode="auto", kernels="auto"):
    """The native drafter's logits after all of `tokens`, then after each token of `path`."""
    source = TargetSource(folder, DeviceConfig(device="cpu", kernels=kernels))
    target = source.load()
    drafter = open_drafter("native", source, False, MethodOptions(mtp_mode=mode)).load(target)
    hidden_states = target.forward(tokens[:-1], causal_layout(0, 0, len(tokens) - 1), ())
    for start, end in ((0, 1), (1, 9), (9, len(hidden_states))):
        drafter.observe({0: Span.cut(tokens, start, hidden_states[start:end])})
    node = DraftNode(0, tokens[-1])
    logits = [drafter.expand([node])]
    for token in path:
        node = DraftNode(0, token, node.depth + 1, given=node.state)
        logits.append(drafter.expand([node]))
    return torch.cat(logits)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("modules", [1, 3])
@torch.no_grad()
def test_deepseeks_modules_give_transformers_logits(modules, kernels, tmp_path):
    model = tiny.reference(deepseek(tmp_path, modules))
    ids = torch.tensor([PROMPT])
    # The class knows only the real model's layer number.
    model._keys_to_ignore_on_load_unexpected = [
        rf"model\.layers\.{4 + n}.*" for n in range(modules)
    ]
    final = model.model(ids[:, :-1]).last_hidden_state
    positions = torch.arange(1, len(PROMPT))[None]
    theirs = MtpModel.from_pretrained(model)
    cache = MtpCache(config=theirs.config)
    path, expected, _ = theirs(ids[:, 1:], final, positions > 0, positions, cache)
    ours = native_logits(tmp_path, PROMPT, path[0, :-1].tolist(), kernels=kernels)
    torch.testing.assert_close(ours, expected[0], **CLOSE)


@pytest.mark.parametrize("module", range(3))
@torch.no_grad()
def test_each_step_uses_its_own_module(module, tmp_path):
    folder = deepseek(tmp_path, 3)
    before = [native_logits(folder, PROMPT, [5, 6], mode) for mode in ("vanilla", "eagle")]
    tiny.edit_tensors(folder, lambda t: t[f"model.layers.{4 + module}.eh_proj.weight"].neg_())
    after = [native_logits(folder, PROMPT, [5, 6], mode) for mode in ("vanilla", "eagle")]
    vanilla, eagle = ((a != b).any(1).tolist() for a, b in zip(before, after, strict=True))
    assert vanilla == [step >= module for step in range(3)]
    assert eagle == [module == 0] * 3


def test_the_draft_length_is_capped_only_in_vanilla_mode(tmp_path, caplog):
    folder = deepseek(tmp_path, 2)
    chain = {"depth": 5, "width": 1, "suffix": False}
    for mode, depth in (("eagle", 5), ("auto", 2)):
        engine = Engine.load(folder, "native", mtp_mode=mode)
        depths, tokens = tiny.depths(engine, PROMPT, max_new_tokens=12, **chain)
        assert (tokens, depths[0]) == (tiny.greedy(folder, PROMPT, 12), depth)
        assert ("at most 2 tokens" in caplog.text) == (depth == 2)


def make_qwen_like(name, folder):
    if name.startswith("exaone"):
        layers = families.WINDOWED | {
            "mlp_layer_types": ["dense"] + ["sparse"] * 3,
            "num_experts": 4,
        }
        tiny.make_target(folder, "exaone_moe", **families.MIXTURE, **layers)
        if name == "exaone-full":
            full = {"mtp_layer_types": ["full_attention"], "mtp_sliding_windows": [0]}
            tiny.edit_json(folder / "config.json", **full)
    elif name == "qwen3-next":
        sizes = families.MIXTURE | {"num_experts": 4, "shared_expert_intermediate_size": 16}
        tiny.make_target(folder, "qwen3_next", **families.QWEN35, **sizes)
    else:
        families.make(name, folder)
    like = 0 if name.startswith("exaone") else 3
    return like, qwen_layout(folder, like)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next", "exaone", "exaone-full"])
@torch.no_grad()
def test_qwens_layout_reused_to_any_depth(name, tmp_path):
    like, own = make_qwen_like(name, tmp_path)
    model = tiny.reference(tmp_path).model
    norm_offset = 1 if name.startswith("qwen") else 0
    layer = copy.deepcopy(model.layers[like])
    for parameter in layer.parameters():
        parameter.mul_(0.9)
    if name == "exaone-full":  # the attention of one of its full layers, which has no RoPE
        weights = layer.self_attn.state_dict()
        layer.self_attn = copy.deepcopy(model.layers[1].self_attn)
        layer.self_attn.load_state_dict(weights)

    def norm(x, name):
        return torch.nn.functional.rms_norm(
            x, [56], norm_offset + own[f"{name}.weight"], model.config.rms_norm_eps
        )

    states = model(torch.tensor([PROMPT[:-1]])).last_hidden_state
    text = [*PROMPT, 5, 6]
    window = 7 if name == "exaone" else 999
    for _ in range(3):
        at = torch.arange(states.shape[1])
        embeds = norm(model.embed_tokens(torch.tensor([text])[:, at + 1]), "pre_fc_norm_embedding")
        x = torch.cat([embeds, norm(states, "pre_fc_norm_hidden")], dim=2) @ own["fc.weight"].T
        axes = at.expand(3, 1, -1) if name == "qwen3.5" else at[None]
        back = at[:, None] - at
        mask = torch.where((back >= 0) & (back < window), 0, -1e9)[None, None]
        x = layer(x, position_embeddings=model.rotary_emb(x, axes), attention_mask=mask)
        states = torch.cat([states, norm(x, "norm")[:, -1:]], dim=1)
    expected = tiny.reference(tmp_path).lm_head(states[0, -3:])
    torch.testing.assert_close(native_logits(tmp_path, PROMPT, [5, 6]), expected, **CLOSE)


@pytest.mark.parametrize("name", ["deepseek-1", "deepseek-3", "qwen3.5", "exaone"])
def test_fine_tuning_starts_from_the_native_modules_and_improves_them(name, prompts_file, tmp_path):
    folder = tmp_path / "target"
    if name.startswith("deepseek"):
        deepseek(folder, modules=int(name[-1]))
    else:
        make_qwen_like(name, folder)
    source = TargetSource(folder, DeviceConfig(device="cpu"))
    target = source.load()
    trainable = method_config_of("mtp", {}).trainable(source, target, torch.rand(260))
    native = open_drafter("native", source, False).load(target)
    tiny.assert_decodes_as_trained(trainable, native, target)

    options = {"steps": 30, "answer_tokens": 16, "learning_rate": 0.01, "draft_vocab_size": 150}
    tuned = train_drafter(folder, tmp_path / "d", method="mtp", data=prompts_file, **options)
    shape = {"max_new_tokens": 16, "nodes": 3, "suffix": False}
    before, after = (
        Engine.load(folder, each).generate_batch(tiny.PROMPTS, **shape)
        for each in ("native", tuned.folder)
    )
    assert [each.token_ids for each in before] == [each.token_ids for each in after]
    assert sum(e.target_passes for e in after) < 0.9 * sum(e.target_passes for e in before)


@torch.no_grad()
def test_fp8_modules_are_scaled_block_by_block(tmp_path):
    key = "model.layers.4.eh_proj.weight"
    folder = deepseek(tmp_path, 1)
    scale = torch.rand(2, 4) + 0.5
    rounded = load_file(folder / "model.safetensors")[key].to(torch.float8_e4m3fn)
    tiny.edit_tensors(folder, lambda t: t.update({key: rounded, key + "_scale_inv": scale}))
    method = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    tiny.edit_json(folder / "config.json", quantization_config=method)
    native = find_native(TargetSource(folder, DeviceConfig()))
    read = native.tensors(1)["layers.0.eh_proj.weight"].read()
    assert read[40, 70] == rounded[40, 70].float() * scale[1, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("model.layers.4.hnorm.weight"), r"lacks the tensor layers\.0\.hnorm"),
        (lambda t: t.update({"model.layers.4.extra.weight": torch.ones(2)}), "nothing uses"),
        (
            lambda t: t.update({"mtp_layers.0.input_proj.weight": torch.ones(2)}),
            "of type deepseek_v3, are not in",
        ),
        (lambda t: [t.pop(key) for key in list(t) if ".layers.4." in key], "has no MTP weights"),
    ],
)
def test_weights_that_are_not_understood_are_refused(change, message, tmp_path):
    tiny.edit_tensors(deepseek(tmp_path, 1), change)
    with pytest.raises(ForedraftError, match=message):
        Engine.load(tmp_path, "native")


@pytest.mark.parametrize("family", ["deepseek", "qwen3.5"])
def test_tuned_modules_go_back_into_the_targets_layout(family, tmp_path):
    if family == "deepseek":
        folder = deepseek(tmp_path / "target", 2)
    else:
        folder = families.make(family, tmp_path / "target")
        qwen_layout(folder, like=3)
    target = tiny.load_target(folder)
    before = load_file(folder / "model.safetensors")
    trainable = tiny.make_trainable(target, method="mtp", draft_vocab_size=None)
    out = export_drafter(
        tiny.save_trainable(trainable, target, tmp_path / "d"), tmp_path / "out", to="vllm"
    )
    after = load_file(out.folder / "model.safetensors")
    assert {k: t.shape for k, t in after.items()} == {k: t.shape for k, t in before.items()}
    changed = {key for key in after if not after[key].equal(before[key])}
    assert changed and all(
        key.startswith(("mtp.", "model.layers.4.", "model.layers.5.")) for key in changed
    )
    drafter = Engine.load(out.folder, "native", device="cpu")._runner.drafter
    tiny.assert_decodes_as_trained(trainable, drafter, target)


def test_speculators_layout(tmp_path):
    folder = families.make("qwen3.5", tmp_path / "target")
    qwen_layout(folder, like=3)
    names = {"fc": "input_proj", "norm": "final_layernorm", "layers.0": ""}
    names |= {"pre_fc_norm_hidden": "hidden_layernorm", "pre_fc_norm_embedding": "token_layernorm"}
    tensors = {
        key.replace(f"mtp.{old}.", f"mtp_layers.0.{new}." if new else "mtp_layers.0."): tensor
        for key, tensor in load_file(folder / "model.safetensors").items()
        for old, new in names.items()
        if key.startswith(f"mtp.{old}.")
    }
    other = tmp_path / "d"
    other.mkdir()
    torch.save(tensors, other / "pytorch_model.bin")
    (other / "config.json").write_text('{"speculators_model_type": "mtp"}')
    source = TargetSource(folder, DeviceConfig(device="cpu"))
    ours, theirs = (open_drafter(name, source, False).stored for name in ("native", other))
    assert ours.keys() == theirs.keys()
    assert all(ours[key].read().equal(theirs[key].read()) for key in ours)


def test_a_kv_transfer_needs_the_same_mode(target_folder, target, tmp_path):
    tiny.save_trainable(tiny.make_trainable(target, method="mtp", modules=2), target, tmp_path)
    held = Engine.load(target_folder, tmp_path, mtp_mode="eagle").prefill("abc")
    with pytest.raises(ForedraftError, match="another mtp_mode"):
        Engine.load(target_folder, tmp_path).resume(held)


def test_a_module_with_the_targets_rope_cannot_be_stretched(tmp_path):
    folder = tmp_path / "target"
    make_qwen_like("exaone", folder)
    options = {"method": "mtp", "steps": 1, "limit": 3, "answer_tokens": 8}
    tuned = train_drafter(folder, tmp_path / "tuned", **options).folder
    with pytest.raises(ForedraftError, match="no plain RoPE of its own"):
        export_drafter(tuned, tmp_path / "out", to="vllm", yarn_factor=2)
