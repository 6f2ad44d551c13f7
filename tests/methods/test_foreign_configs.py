"""Config keys that other trainers write, each read as the engines read it."""

import json
from dataclasses import replace

import families
import pytest
import tiny
import torch
from transformers import Qwen2VLTextConfig, Qwen3Config, Qwen3Model
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VLRotaryEmbedding

from foredraft import DrafterModel, ForedraftError, diagnose
from foredraft.methods.checkpoint.files import Overrides
from foredraft.methods.checkpoint.store import open_checkpoint
from foredraft.methods.eagle3.engines import sglang_aux_layers
from foredraft.nn.rope import Rope
from foredraft.targets.source import DeviceConfig, TargetSource

AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"
BASE = {"rope_theta": 50.0}
YARN = BASE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
SECTION = {"mrope_section": [2, 2, 2]}
DOCTOR = {"prompts": tiny.PROMPTS[:4], "max_new_tokens": 8, "device": "cpu"}


def foreign(target, folder, changes, drop=(), **options):
    """A trainable drafter, saved as if by another trainer, with these changes to its config."""
    trainable = tiny.make_trainable(target, **options)
    tiny.save_trainable(trainable, target, folder)
    tiny.edit_json(folder / "config.json", drop=["foredraft", *drop])
    tiny.edit_json(folder / "config.json", **changes)
    return trainable


def opened(target, folder, *overrides):
    source = TargetSource(target.spec.name, DeviceConfig(device="cpu"))
    return open_checkpoint(folder, source, Overrides(set=overrides))


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
@pytest.mark.parametrize(
    ("trained", "written"),
    [
        (BASE, {"rope_parameters": BASE | SECTION | {"mrope_interleaved": True}}),
        (BASE, BASE | {"rope_scaling": SECTION | {"type": "mrope"}}),
        (BASE, BASE | {"rope_scaling": SECTION | {"rope_type": "mrope", "interleaved": True}}),
        (YARN, {"rope_parameters": YARN | SECTION}),
        (YARN, {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}),
        (BASE, {"rope_parameters": {"full_attention": BASE, "sliding_attention": YARN}}),
        (BASE | {"partial_rotary_factor": 0.5}, {"rope_parameters": BASE | {"rope_dim": 6}}),
    ],
)
def test_spellings_of_rope_give_the_trained_logits(method, trained, written, target, tmp_path):
    keys = ["rope_theta", "rope_parameters", "rope_scaling", "partial_rotary_factor"]
    trainable = foreign(target, tmp_path, written, keys, method=method, rope_parameters=trained)
    tiny.assert_decodes_as_trained(trainable, opened(target, tmp_path).load(target), target)


def test_mrope_on_text_is_what_qwen2_vl_computes():
    fields = BASE | SECTION | {"rope_type": "default"}
    config = Qwen2VLTextConfig(hidden_size=48, num_attention_heads=4, rope_parameters=dict(fields))
    positions = torch.arange(0, 250, 10)
    cos, sin = Qwen2VLRotaryEmbedding(config)(torch.zeros(1), positions.expand(3, 1, -1))
    table = Rope.from_config({"rope_parameters": fields}).table(12, positions)
    expected = torch.cat([cos[..., :6], sin[..., :6]], dim=-1)
    torch.testing.assert_close(table.expand_as(expected), expected, atol=1e-4, rtol=1e-4)


def test_layers_that_need_two_ropes_are_refused(target, tmp_path):
    changes = {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 9,
        "rope_parameters": {"full_attention": BASE, "sliding_attention": YARN},
    }
    foreign(target, tmp_path, changes, layers=2)
    with pytest.raises(ForedraftError, match="layer types do not share one"):
        opened(target, tmp_path)


def test_an_unknown_key_is_named_and_not_called_a_typo(target, tmp_path):
    foreign(target, tmp_path, {"rope_parameters": BASE | {"use_fope": True}})
    with pytest.raises(ForedraftError, match="does not support the key use_fope") as caught:
        opened(target, tmp_path)
    assert "spelling" not in str(caught.value)


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("eagle3", {"eagle_config": {AUX_LAYERS: [1, 2, 4]}}),
        ("eagle3", {"eagle_config": {AUX_LAYERS: [1, 2, 4]}, AUX_LAYERS: [1, 2, 4]}),
        ("eagle3", {"eagle_config": {"layer_ids": [1, 2, 4]}}),
        ("eagle3", {"target_layer_ids": [0, 1, 3]}),
        ("dflash", {"dflash_config": {"target_layer_ids": [1, 2, 4]}}),
        ("dflash", {"dflash_config": {"layer_ids": [1, 2, 4]}}),
        ("dflash", {"dspark_target_layer_ids": [0, 1, 3]}),
        ("dflash", {AUX_LAYERS: [1, 2, 4]}),
    ],
)
def test_spellings_of_the_aux_layers_give_the_trained_logits(method, changes, target, tmp_path):
    keys = [AUX_LAYERS, "eagle_config", "dflash_config", "target_layer_ids"]
    trainable = foreign(target, tmp_path, changes, keys, method=method, taps=(1, 2, 4))
    checkpoint = opened(target, tmp_path)
    assert (checkpoint.aux_layers, checkpoint.files.complaints) == ((1, 2, 4), {})
    tiny.assert_decodes_as_trained(trainable, checkpoint.load(target), target)


def test_a_dflash_whose_two_lists_of_aux_layers_disagree_warns(target, tmp_path, caplog):
    foreign(target, tmp_path, {AUX_LAYERS: [0, 2]}, method="dflash", taps=(1, 3))
    assert opened(target, tmp_path).aux_layers == (1, 3)
    assert "[1, 3] (which is used) and [0, 2]" in caplog.text


def test_sglang_takes_a_list_with_the_layer_count_as_it_stands_only_for_gpt_oss(target):
    assert sglang_aux_layers([2, 4], replace(target.spec, family="gpt_oss")) == [2, 4]
    assert sglang_aux_layers([2, 4], target.spec) == [3, 5]


@pytest.mark.parametrize(
    ("method", "setting", "changes"),
    [
        ("eagle3", "taps", {AUX_LAYERS: [1, 1, 9]}),
        ("dflash", "taps", {"dflash_config": {"target_layer_ids": [2, 3, 5]}}),
        ("dflash", "rope", {"rope_scaling": {"rope_type": "longrope"}}),
        ("mtp", "rope", {"rope_parameters": {"rope_theta": "high"}, "rope_theta": "high"}),
    ],
)
def test_doctor_opens_and_mends_what_loading_refuses(method, setting, changes, target, tmp_path):
    foreign(target, tmp_path / "d", changes, method=method, **_three_aux_layers(method))
    with pytest.raises(ForedraftError, match="foredraft doctor"):
        opened(target, tmp_path / "d")
    report = diagnose(target.spec.name, tmp_path / "d", fix=tmp_path / "fixed", **DOCTOR)
    assert setting in [finding["setting"] for finding in report["findings"]]
    assert opened(target, tmp_path / "fixed").files.complaints == {}


def _three_aux_layers(method):
    return {} if method == "mtp" else {"taps": (1, 2, 3)}


@torch.no_grad()
def scaled_block_logits(model, folder, ids, scale):
    """The block after `ids`, from transformers' Qwen3 layer and the drafter's files alone."""
    raw = json.loads((folder / "config.json").read_text())
    weights = tiny.load_file(folder / "model.safetensors")
    qwen = Qwen3Model(Qwen3Config(**raw, attn_implementation="eager"))
    qwen.load_state_dict(weights, strict=False)
    states = model(ids[:, :-1], output_hidden_states=True).hidden_states
    aux_states = torch.cat([states[layer + 1][0] for layer in raw["target_layer_ids"]], dim=1)
    context = torch.nn.functional.rms_norm(
        aux_states @ weights["fc.weight"].T,
        [56],
        weights["hidden_norm.weight"],
        raw["rms_norm_eps"],
    )
    block = [int(ids[0, -1])] + [raw["mask_token_id"]] * (raw["block_size"] - 1)
    x, (layer,) = scale * model.get_input_embeddings().weight[block], qwen.layers
    both = torch.cat([context, layer.input_layernorm(x)])[None]
    angles = qwen.rotary_emb(both, torch.arange(both.shape[1])[None])
    x = x + layer.self_attn(both, angles, None)[0][0, len(context) :]
    x = x + layer.mlp(layer.post_attention_layernorm(x))
    return states, (qwen.norm(x) @ weights["lm_head.weight"].T)[1:]


@pytest.mark.parametrize(
    ("family", "changes", "scale", "warning"),
    [
        ("gemma4", {"final_logit_softcapping": 30.0}, 56**0.5, "taken to be scaled by 7.483"),
        ("gemma2", {"final_logit_softcapping": 30.0}, 56**0.5, "taken to be scaled by 7.483"),
        ("gemma3", {}, 1, "taken to be raw, though the target's is scaled by 7.483"),
        ("gemma3", {"final_logit_softcapping": 30.0, "input_embedding_scale": 1}, 1, None),
        ("llama", {"final_logit_softcapping": 30.0}, 1, None),
    ],
)
def test_a_dflash_on_a_scaled_embedding(family, changes, scale, warning, tmp_path, caplog):
    target_folder, folder = families.make(family, tmp_path / "target"), tmp_path / "drafter"
    unsaid = ["input_embedding_scale", "dflash_config"]
    foreign(tiny.load_target(target_folder), folder, changes, unsaid, method="dflash", taps=(1, 3))
    caplog.clear()
    drafter = DrafterModel.from_pretrained(folder, target=target_folder)
    assert (warning in caplog.text) if warning else ("scaled" not in caplog.text)

    ids = torch.arange(40, 60)[None]
    states, expected = scaled_block_logits(tiny.reference(target_folder), folder, ids, scale)
    torch.testing.assert_close(
        drafter(ids[:, 1:], states).logits[0], expected, atol=5e-4, rtol=1e-4
    )


def test_a_multiplier_outside_the_embedding_is_known_too(tmp_path):
    folder = tiny.make_target(tmp_path, "granite", embedding_multiplier=12.0)
    assert TargetSource(folder, DeviceConfig()).spec.embedding_scale == 12
