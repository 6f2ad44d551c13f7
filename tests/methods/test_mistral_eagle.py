"""Mistral Large 3's EAGLE drafter, against transformers' Mistral 4 layers, which scale queries."""

import json

import pytest
import steered
import tiny
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel

from foredraft import Engine, ForedraftError, export_drafter
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.targets.source import DeviceConfig, TargetSource

LATENT = {"q_lora_rank": 20, "kv_lora_rank": 16, "v_head_dim": 10}
LATENT |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4}
SCALING = {"original_max_position_embeddings": 16, "beta": 0.5}
YARN = {"factor": 8, "original_max_position_embeddings": 16, "alpha": 1, "beta": 2}
PARAMS = LATENT | {"dim": 56, "hidden_dim": 40, "n_layers": 2, "n_heads": 4, "n_kv_heads": 4}
PARAMS |= {"norm_eps": 1e-6, "rope_theta": 50.0, "vocab_size": tiny.VOCABULARY, "moe": None}
NAMES = {
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_a_proj": "attention.wq_a",
    "self_attn.q_a_layernorm": "attention.q_a_norm",
    "self_attn.q_b_proj": "attention.wq_b",
    "self_attn.kv_a_proj_with_mqa": "attention.wkv_a_with_mqa",
    "self_attn.kv_a_layernorm": "attention.kv_a_norm",
    "self_attn.kv_b_proj": "attention.wkv_b",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    folder = tiny.make_target(tmp_path_factory.mktemp("endless"))
    tiny.remove_end_tokens(folder)
    return folder


def make_drafter(folder, target_folder, apply_scale=False):
    """Mistral's two files, with FP8 matrices. Returns the reference for their logits."""
    rope = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 8.0, "attention_factor": 1.0}
    rope |= {"original_max_position_embeddings": 16, "beta_fast": 2.0, "beta_slow": 1.0}
    rope |= {"llama_4_scaling_beta": 0.5, "mscale_all_dim": float(apply_scale)}
    sizes = {"hidden_size": 56, "intermediate_size": 40, "num_hidden_layers": 2, "vocab_size": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "first_k_dense_replace": 2}
    sizes |= {"max_position_embeddings": 128, "pad_token_id": 0, "rms_norm_eps": 1e-6}
    torch.manual_seed(0)
    config = AutoConfig.for_model("mistral4", **sizes, **LATENT, rope_parameters=rope)
    layers = tiny.randomize(AutoModel.from_config(config, attn_implementation="eager"))
    del layers.embed_tokens
    layers.eagle_linear = tiny.randomize(torch.nn.Linear(112, 56, bias=False))

    tensors = {}
    for name, weight in layers.state_dict().items():
        for theirs, mistrals in NAMES.items():
            name = name.replace(theirs, mistrals)
        tensors[name] = weight
        if weight.ndim == 2:
            tensors[name] = (weight * 256).to(torch.float8_e4m3fn)
            tensors[name.replace("weight", "qscale_weight")] = torch.tensor(1 / 256)
            tensors[name.replace("weight", "qscale_act")] = torch.tensor(0.1)
            weight.copy_(tensors[name].float() / 256)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "consolidated.safetensors")
    params = PARAMS | {"llama_4_scaling": SCALING, "yarn": YARN | {"apply_scale": apply_scale}}
    (folder / "params.json").write_text(json.dumps(params))
    target = tiny.reference(target_folder)

    def logits(text, path):
        states = target.model(torch.tensor([text[:-1]])).last_hidden_state
        embeds = target.model.embed_tokens(torch.tensor([text[1:] + path]))
        for _ in range(len(path) + 1):
            joined = layers.eagle_linear(torch.cat([embeds[:, : states.shape[1]], states], dim=2))
            last = layers(inputs_embeds=joined).last_hidden_state[:, -1:]
            states = torch.cat([states, last], dim=1)
        return target.lm_head(last)[0, 0]

    return logits


@pytest.mark.parametrize(("apply_scale", "kernels"), [(False, "auto"), (True, "torch")])
def test_it_decodes_exactly_with_transformers_logits(apply_scale, kernels, endless, tmp_path):
    reference = make_drafter(tmp_path, endless, apply_scale)
    steered.assert_decodes_exactly(
        endless, tmp_path, reference, forks=True, batches=True, kernels=kernels
    )


def test_it_trains_what_it_decodes_and_a_tuned_one_opens(target_folder, prompts_file, tmp_path):
    make_drafter(tmp_path / "first", target_folder, apply_scale=True)
    source = TargetSource(target_folder, DeviceConfig(device="cpu"))
    target = source.load()
    saved = open_drafter(tmp_path / "first", source, False)
    trainable = saved.trainable(target, saved.objective())
    tiny.assert_decodes_as_trained(trainable, saved.load(target), target)

    options = {"steps": 2, "answer_tokens": 4, "data": prompts_file}
    tuned = tiny.overfit(target_folder, tmp_path / "d", warm_start=tmp_path / "first", **options)
    assert open_drafter(tuned, source, False).config == saved.config
    with pytest.raises(ForedraftError, match="does not write Mistral's own files"):
        export_drafter(tuned, tmp_path / "out", to="vllm")


def test_an_eagle3_with_latent_attention_scales_its_queries_too(target, target_folder, tmp_path):
    trainable = tiny.make_trainable(target, decoder_type="mla")
    batch = tiny.packed(target, trainable.aux_layers)
    source = TargetSource(target_folder, DeviceConfig(device="cpu"))
    folder = tiny.save_trainable(trainable, target, tmp_path / "d")
    tiny.edit_json(folder / "config.json", llama_4_scaling=SCALING)
    saved = open_drafter(folder, source, False)
    scaled = saved.trainable(target, saved.objective())
    tiny.assert_decodes_as_trained(scaled, saved.load(target), target)
    before, after = (next(each.logits(each.model, batch, 1))[0] for each in (trainable, scaled))
    assert ((before - after).abs().amax(1) > 1e-4).equal(batch.positions[batch.scored] >= 16)
    with pytest.raises(ForedraftError, match="takes query_scaling to be null"):
        export_drafter(folder, tmp_path / "out", to="vllm")


def test_mistrals_other_eagles_are_refused_by_name(target_folder, tmp_path):
    make_drafter(tmp_path, target_folder)
    tiny.edit_json(tmp_path / "params.json", drop=LATENT)
    with pytest.raises(ForedraftError, match="is a Mistral EAGLE without latent attention"):
        Engine.load(target_folder, tmp_path)
