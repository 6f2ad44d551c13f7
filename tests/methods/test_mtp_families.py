"""The native modules of each family, against transformers' `MtpModel` reading the same files."""

import copy
import re

import families
import pytest
import steered
import tiny
import tiny_gguf
import torch
from safetensors.torch import load_file
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from foredraft import Engine, ForedraftError, diagnose, export_drafter, train_drafter
from foredraft.core.draft_node import DraftNode
from foredraft.core.span import Span
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.methods.mtp.native import find_native
from foredraft.targets.source import DeviceConfig, TargetSource

TEXT = list(range(10, 20))
TWO = {"num_hidden_layers": 2, "pad_token_id": 0}
GLM = families.MIXTURE | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
SLIDING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
BY_KIND = {"full_attention": {"rope_theta": 1e4}, "sliding_attention": {"rope_theta": 30.0}}
BY_KIND = {kind: rope | {"rope_type": "default"} for kind, rope in BY_KIND.items()}
STEP = families.MIXTURE | {"n_routed_experts": 4, "share_expert_dim": 16, "sliding_window": 7}
STEP |= {
    "layer_types": SLIDING["layer_types"],
    "mlp_layer_types": ["dense", "sparse"],
}
QWEN4 = families.QWEN35_MOE | {"layer_types": ["linear_attention", "indexed_attention"]}
QWEN4 |= {"hc_count": 2, "hc_lowrank": 8, "indexer_head_dim": 16, "indexer_n_heads": 16}
QWEN4 |= {"indexer_budget": 16, "intermediate_size": tiny.UNSET}
INKLING = families.MIXTURE | {"n_routed_experts": 4, "local_layer_ids": [0], "d_rel": 4}
INKLING |= {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 12}
INKLING |= {"sliding_window_size": 7, "rel_extent": 16, "logits_mup_width_multiplier": 3.0}
INKLING |= {"mtp_local_layer_ids": [1], "chain_hidden_post_norm": True}
LING = families.MLA | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
LING |= {"n_routed_experts": tiny.UNSET, "num_local_experts": 4}

# From `MtpModel`'s names to those of each layout. Module k of the first is layer 2 + k.
AFTER_LAYERS = {
    r"layers\.(\d)\.mtp_block\.": r"model.layers.2+\1.",
    r"^layers\.(\d)\.post_norm": r"model.layers.2+\1.shared_head.norm",
    r"^layers\.(\d)": r"model.layers.2+\1",
}
QWEN = {
    r"layers\.0\.enorm": "pre_fc_norm_embedding",
    r"layers\.0\.hnorm": "pre_fc_norm_hidden",
    r"layers\.0\.eh_proj": "fc",
    r"layers\.0\.e_proj": "fc_embedding",
    r"layers\.0\.h_proj": "fc_hidden",
    r"layers\.0\.hyper_connection_mixer": "hyper_connection_mixer",
    r"layers\.0\.post_norm": "norm",
    r"mtp_block\.": "",
    r"^": "mtp.",
}
ERNIE = {
    r"layers\.0\.enorm": "model.mtp_emb_norm.0",
    r"layers\.0\.hnorm": "model.mtp_hidden_norm.0",
    r"layers\.0\.eh_proj": "model.mtp_linear_proj.0",
    r"layers\.0\.mtp_block": "model.mtp_block.0",
    r"layers\.0\.post_norm": "model.norm",
}
CHAINED = {
    r"\.enorm": ".embed_norm",
    r"\.hnorm": ".hidden_norm",
    r"\.eh_proj": ".input_proj",
    r"mtp_block": "transformer_block",
    r"shared_post_norm": "chain_norm",
    r"^": "model.mtp.",
}
# name: (model type, config, modules, layout)
FAMILIES = {
    "deepseek-v3": ("deepseek_v3", families.MLA, 2, AFTER_LAYERS),
    "deepseek-v3.2": ("deepseek_v32", families.SPARSE, 1, AFTER_LAYERS),
    "glm-5": (
        "glm_moe_dsa",
        families.SPARSE | {"indexer_types": ["full", "shared"]},
        1,
        AFTER_LAYERS,
    ),
    "glm-4.5": ("glm4_moe", GLM | {"head_dim": 16}, 1, AFTER_LAYERS),
    "param-2": ("param2moe", GLM | {"head_dim": 16}, 1, AFTER_LAYERS),
    "sarvam-mla": ("sarvam_mla", families.MLA | {"q_lora_rank": None}, 1, AFTER_LAYERS),
    "ling-3": ("bailing_hybrid", LING, 1, AFTER_LAYERS),
    "ernie-4.5": (
        "ernie4_5_moe",
        {
            "moe_intermediate_size": 24,
            "moe_k": 2,
            "moe_num_experts": 4,
            "tie_word_embeddings": False,
        },
        1,
        ERNIE,
    ),
    "mellum": (
        "mellum",
        families.MIXTURE | SLIDING | {"num_experts": 4, "rope_parameters": BY_KIND},
        1,
        QWEN,
    ),
    "step-3.7": ("step3p7", STEP, 3, AFTER_LAYERS),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        families.STATEFUL["qwen3.5-moe"][2] | {"layer_types": families.HYBRID[:2]},
        1,
        QWEN,
    ),
    "qwen4": ("qwen4_moe_text", QWEN4, 1, QWEN),
    "inkling": ("inkling_text", INKLING, 2, CHAINED),
}
# These targets are on the hf_sequential tier. Every other must batch and share prefixes.
SEQUENTIAL = {"ling-3", "qwen4", "inkling"}


def make_target(folder, family, config, count):
    if family != "step3p7":
        return tiny.make_target(folder, family, **config | TWO, num_mtp_layers=count)
    text = tiny.SIZES | config | TWO | {"num_nextn_predict_layers": count}
    text |= {"mtp_layer_types": ["sliding_attention"] * count, "rope_parameters": BY_KIND}
    text |= {"mtp_mlp_layer_types": ["dense"] * count}
    vision = families.VISION_TOWER | {"num_hidden_layers": 1}
    families.save_vision_model(folder, family, text_config=text, vision_config=vision)
    tiny.byte_tokenizer().save_pretrained(folder)
    return folder


def unstacked(tensors):
    """With each expert's three matrices apart, as most checkpoints have them."""
    for name, tensor in tensors.items():
        owner, _, part = name.rpartition(".")
        if not owner.endswith("experts") or tensor.ndim != 3:
            yield name, tensor
            continue
        parts = ("gate", "up") if part == "gate_up_proj" else ("down",)
        for expert, matrix in enumerate(tensor):
            for each, piece in zip(parts, matrix.chunk(len(parts)), strict=True):
                yield f"{owner}.{expert}.{each}_proj.weight", piece.clone()


def make(folder, family, config, count, layout):
    """A target with random modules in its files, and the reference for their logits."""
    tiny.remove_end_tokens(make_target(folder, family, config, count))
    model = tiny.reference(folder)
    text = model.config.get_text_config()
    for name in ("layer_types", "mlp_layer_types"):  # for the families that it does not map
        if getattr(text, name, None) and not getattr(text, f"mtp_{name}", None):
            setattr(text, f"mtp_{name}", getattr(text, name)[-1:] * count)
    if not hasattr(type(text), "num_mtp_layers") and "num_mtp_layers" not in text.attribute_map:
        tiny.edit_json(folder / "config.json", drop=["num_mtp_layers"])

    mtp = MtpModel(copy.deepcopy(model), count).eval()
    own = {k: t for k, t in mtp.state_dict().items() if k.startswith(("layers.", "shared_post"))}
    torch.manual_seed(1)
    for name, tensor in own.items():
        tensor.normal_(float("norm" in name), 0.2)
    if layout is ERNIE:
        own["layers.0.post_norm.weight"].copy_(model.model.norm.weight.detach())
    keyed = {}
    for name, tensor in own.items() if family.startswith("inkling") else unstacked(own):
        for pattern, replacement in layout.items():
            name = re.sub(pattern, replacement, name)
        keyed[re.sub(r"2\+(\d)", lambda match: str(2 + int(match[1])), name)] = tensor.clone()
    tiny.edit_tensors(folder, lambda tensors: tensors.update(keyed))
    return reference_logits(model, mtp)


def reference_logits(model, mtp):
    """Several modules run one after another, and a single one runs on its own outputs."""
    decoder, kept = model.get_decoder(), {}
    has_streams = hasattr(decoder, "hyper_connection_mixer")
    for module in mtp.layers:  # `MtpModel` expects a bare tensor, which GLM-5's layer does not give
        module.mtp_block.register_forward_hook(
            lambda *call: kept.update(out=bare(call[2])) or kept["out"]
        )
    decoder.layers[-1].register_forward_hook(lambda *call: kept.update(out=bare(call[2])))

    def run(module, states, tokens):
        positions = module + 1 + torch.arange(len(tokens))[None]
        if hasattr(mtp.rotary_emb, "mrope_section"):
            positions = positions[None]
        cache = MtpCache(config=mtp.config)
        return mtp.forward_layer(module, states, positions, cache, torch.tensor([tokens]))

    def logits(text, path):
        states = decoder(torch.tensor([text[:-1]])).last_hidden_state
        states = kept["out"] if has_streams else states
        tokens = text[1:] + path
        for depth in range(len(path) + 1):
            if len(mtp.layers) > 1:
                states = outputs = run(depth, states, tokens[depth : depth + states.shape[1]])
            else:
                outputs = run(0, states, tokens[: states.shape[1]])
                states = torch.cat([states, (kept["out"] if has_streams else outputs)[:, -1:]], 1)
        return mtp._project_to_logits(outputs)[0, -1]

    return logits


@torch.inference_mode()
def first_logits(engine):
    """Those of the first draft token after `TEXT`."""
    target, drafter = engine._runner.target, engine._runner.drafter
    drafter.observe({0: Span.cut(TEXT, 0, tiny.features_of(target, TEXT, drafter.aux_layers))})
    return drafter.expand([DraftNode(0, TEXT[-1])])[0]


def bare(output):
    return output[0] if isinstance(output, tuple) else output


@pytest.mark.parametrize("name", FAMILIES)
def test_it_decodes_exactly_with_transformers_logits(name, tmp_path):
    reference = make(tmp_path, *FAMILIES[name])
    is_paged = name not in SEQUENTIAL
    steered.assert_decodes_exactly(
        tmp_path, "native", reference, forks=is_paged, batches=is_paged, samples=3
    )


@pytest.mark.parametrize("name", ["deepseek-v3", "glm-5", "qwen3.5-moe", "qwen4", "inkling"])
def test_rounded_modules_stay_near_transformers_logits(name, tmp_path):
    expected = make(tmp_path, *FAMILIES[name])(TEXT, [])
    rounded = first_logits(Engine.load(tmp_path, "native", device="cpu", quantize="drafter"))
    assert 1e-3 < (rounded - expected).std() / expected.std() < 0.1


def test_modules_draft_for_a_target_in_4_bits(tmp_path):
    make(tmp_path, *FAMILIES["deepseek-v3"])
    engine = Engine.load(tmp_path, "native", device="cpu", quantize="all", bits=4)
    plain, drafted = (engine.generate("hi", max_new_tokens=6, nodes=nodes) for nodes in (0, 3))
    assert plain.token_ids == drafted.token_ids


def test_lings_own_name_for_a_modules_last_norm_is_refused(tmp_path):
    """vLLM reads that norm as `final_layernorm`, which transformers' table lacks."""
    make(tmp_path, *FAMILIES["ling-3"])
    mapped, own = (f"model.layers.2.{n}.weight" for n in ("shared_head.norm", "final_layernorm"))
    tiny.edit_tensors(tmp_path, lambda tensors: tensors.update({own: tensors.pop(mapped)}))
    with pytest.raises(ForedraftError, match=rf"MtpModel maps \(nothing uses {own}\)"):
        Engine.load(tmp_path, "native")


def test_mla_is_cached_as_its_latent(tmp_path):
    make(tmp_path, *FAMILIES["deepseek-v3"])
    caches = Engine.load(tmp_path, "native", device="cpu")._runner.drafter.caches
    assert [cache.block_bytes for cache in caches] == [32 * (16 + 4) * 4] * 2


@pytest.mark.parametrize("name", ["glm-5", "ernie-4.5", "mellum", "qwen3.5-moe"])
def test_tuned_modules_decode_as_trained_and_leave_the_target_as_it_was(name, tmp_path):
    family, config, *rest = FAMILIES[name]
    folder = tmp_path / "target"
    # Training attends to every token, as the indexer does within its budget.
    make(folder, family, config | {"index_topk": 64} if name == "glm-5" else config, *rest)
    source = TargetSource(folder, DeviceConfig(device="cpu"))
    target = source.load()
    native = open_drafter("native", source, False)
    trainable = native.trainable(target, native.objective())
    trainable.method, trainable.aux_layers = "mtp", ()
    trainable.loss(tiny.packed(target, ()), 1.0).backward()
    torch.optim.SGD(trainable.model.parameters(), lr=0.01).step()
    tuned = tiny.save_trainable(trainable, target, tmp_path / "tuned")
    out = export_drafter(tuned, tmp_path / "out", to="vllm").folder

    before, after = (load_file(each / "model.safetensors") for each in (folder, out))
    assert {k: t.shape for k, t in after.items()} == {k: t.shape for k, t in before.items()}
    changed = {key for key in after if not after[key].equal(before[key])}
    assert changed and all(re.search(r"mtp|layers\.2\.", key) for key in changed)
    drafter = Engine.load(out, "native", device="cpu")._runner.drafter
    tiny.assert_decodes_as_trained(trainable, drafter, target)


def test_tuned_modules_are_rounded_beside_a_quantised_gguf_target(tmp_path):
    folder = tiny_gguf.make_original(tmp_path / "original", num_hidden_layers=1)
    file = tiny_gguf.convert(folder, tmp_path / "tiny-Q8_0.gguf", "Q8_0")
    width = tiny_gguf.SIZES["hidden_size"]

    def add_module(tensors):
        for key in [key for key in tensors if key.startswith("model.layers.0.")]:
            tensors[key.replace("model.", "mtp.")] = tensors[key].clone()
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            tensors[f"mtp.{name}.weight"] = torch.ones(width)
        tensors["mtp.fc.weight"] = 0.1 * torch.randn(width, 2 * width)

    tiny.edit_tensors(folder, add_module)
    source = TargetSource(folder, DeviceConfig(device="cpu", tier="hooked"))
    target = source.load()
    native = open_drafter("native", source, False)
    trainable = native.trainable(target, native.objective())
    trainable.method, trainable.aux_layers = "mtp", ()
    tuned = tiny.save_trainable(trainable, target, tmp_path / "tuned")

    rounded, exact = (
        first_logits(Engine.load(file, tuned, device="cpu", allow_other_target=True, quantize=how))
        for how in ("auto", "none")
    )
    assert 1e-3 < (rounded - exact).std() / exact.std() < 0.3


@pytest.mark.parametrize("family", ["sarvam_moe", "param2moe"])
def test_a_familys_own_conversions_apply_in_both_directions(family, tmp_path):
    """These files fuse q, k and v, and rename the attention. The third layer is the module's."""
    sizes = GLM | {"num_hidden_layers": 3, "head_dim": 16, "num_mtp_layers": 1}
    tiny.make_target(tmp_path, family, **sizes)
    tiny.edit_json(tmp_path / "config.json", num_hidden_layers=2)
    parts = {name: torch.randn(56) for name in ("enorm", "hnorm", "shared_head.norm")}
    parts["eh_proj"] = torch.randn(56, 112)
    added = {f"model.layers.2.{name}.weight": tensor for name, tensor in parts.items()}
    tiny.edit_tensors(tmp_path, lambda tensors: tensors.update(added))
    model = tiny.reference(tmp_path)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\."]
    theirs = MtpModel.from_pretrained(model).layers[0].mtp_block.state_dict()

    native = find_native(TargetSource(tmp_path, DeviceConfig()))
    ours = {name: stored.read() for name, stored in native.tensors(1).items()}
    assert all(ours[f"layers.0.block.{name}"].equal(tensor) for name, tensor in theirs.items())
    files = load_file(tmp_path / "model.safetensors")
    in_module = {key: tensor for key, tensor in files.items() if ".layers.2." in key}
    assert any("query_key_value" in key for key in in_module)
    torch.testing.assert_close(native.to_target_layout(ours), in_module, atol=0, rtol=0)


def test_fine_tuning_a_mixture_of_experts_can_be_planned(tmp_path):
    make(tmp_path / "target", *FAMILIES["glm-4.5"])
    assert train_drafter(tmp_path / "target", tmp_path / "d", method="mtp", plan_for="H100").needs


def test_modules_on_transformers_own_cache_only_decode(tmp_path):
    folder = tmp_path / "target"
    make(folder, *FAMILIES["inkling"])
    for use in (
        lambda: train_drafter(folder, tmp_path / "d", method="mtp"),
        lambda: train_drafter(folder, tmp_path / "d", warm_start="native"),
        lambda: diagnose(folder, "native", ["a", "b"]),
    ):
        with pytest.raises(ForedraftError, match="of type inkling_text, run only on transformers'"):
            use()
    assert not (tmp_path / "d").exists()


@pytest.mark.parametrize(
    "key",
    [
        "model.mtp_layers.0.token_layernorm.weight",  # MiMo
        "model.mtp.layers.0.final_layernorm.weight",  # MiMo-V2
        "model.mtp.layers.0.transformer_layer.mlp.up_proj.weight",  # LongCat
        "mtp.0.hc_head_fn",  # DeepSeek-V4
    ],
)
def test_another_layout_is_refused_by_a_tensor_that_has_no_place(key, target_folder, copy_of):
    folder = copy_of(target_folder)
    tiny.edit_tensors(folder, lambda tensors: tensors.update({key: torch.ones(56)}))
    with pytest.raises(ForedraftError, match=rf"MtpModel maps \(nothing uses {key}\)"):
        Engine.load(folder, "native")
