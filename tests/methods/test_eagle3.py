"""Training, decoding and an independent reading of the saved files must give the same logits."""

import json

import pytest
import steered
import tiny
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

from foredraft import DrafterModel, Engine, ForedraftError, train_drafter
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.methods.eagle3.mixing import mix_states
from foredraft.nn.attention import unrolled
from foredraft.targets.source import DeviceConfig, TargetSource

VARIANTS = {
    "default": {},
    "original": {"fc_norm": False, "draft_vocab_size": tiny.VOCABULARY},
    "3.1": {"norm_output": True, "taps": (1, 3)},
    "speculators": {"fc_norm": False, "norm_before_fc": True, "norm_before_residual": True},
    "partial-rope": {"rope_parameters": {"rope_theta": 50, "partial_rotary_factor": 0.5}},
    "eh-proj": {"eh_proj_before_attn": True, "layers": 2},
    "narrow": {"hidden_size": 40},
    "three-layers": {"layers": 3, "taps": (4,)},
}


def deepseeks_attention(config, weights, prefix, x):
    """transformers' MLA on `x` [T, any width], with the weights whose names start with `prefix`."""
    names = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    sizes = DeepseekV3Config(
        **{name: config[name] for name in (*names, "hidden_size", "num_attention_heads")},
        num_key_value_heads=config["num_attention_heads"],
        rope_parameters={"rope_type": "default", "rope_theta": config["rope_theta"]},
        attn_implementation="eager",
    )
    attention = deepseek.DeepseekV3Attention(sizes, 0)
    for name, part in attention.named_children():
        part.weight.data = weights[prefix + name]
        part.variance_epsilon = config["rms_norm_eps"]
    cos_sin = deepseek.DeepseekV3RotaryEmbedding(sizes)(x, torch.arange(len(x))[None])
    mask = torch.full((1, 1, len(x), len(x)), -torch.inf).triu(1)
    return attention(x[None], position_embeddings=cos_sin, attention_mask=mask)[0][0]


def paper_logits(folder, model, tokens, position, depth):
    """EAGLE-3 from its equations and the files alone: no cache, no packing, none of our code."""
    config = json.loads((folder / "config.json").read_text())
    w = load_file(folder / "model.safetensors")
    w = {key.replace("midlayer", "layers.0").removesuffix(".weight"): t for key, t in w.items()}

    def norm(x, name):
        return x * (x.square().mean(-1, keepdim=True) + config["rms_norm_eps"]).rsqrt() * w[name]

    def heads(x, name, rotate=True):
        x = (x @ w[name].T).view(len(x), -1, config["head_dim"]).transpose(0, 1)
        if rotate:
            half = int(config["head_dim"] * config.get("partial_rotary_factor", 1)) // 2
            angles = torch.arange(x.shape[1])[:, None] / config["rope_theta"] ** (
                torch.arange(half) / half
            )
            turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.exp(1j * angles)
            x = torch.cat([turned.real, turned.imag, x[..., 2 * half :]], dim=-1)
        return x.repeat_interleave(config["num_attention_heads"] // len(x), dim=0)

    def attention(u, name):
        if config.get("kv_lora_rank"):
            return deepseeks_attention(config, w, name, u)
        q, k, v = (heads(u, f"{name}{n}_proj", n != "v") for n in "qkv")
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return mixed.transpose(0, 1).flatten(1) @ w[name + "o_proj"].T

    def drafter_layers(x, embeds):
        if joined := "eh_proj" in w:
            x = torch.cat([norm(embeds, "enorm"), x], dim=1) @ w["eh_proj"].T
        for index in range(config["num_hidden_layers"]):
            at = f"layers.{index}."
            u = norm(x, at + "hidden_norm")
            if index == 0 and not joined:
                x = u if config["norm_before_residual"] else x
                u = torch.cat([norm(embeds, at + "input_layernorm"), u], dim=1)
            x = x + attention(u, at + "self_attn.")
            u = norm(x, at + "post_attention_layernorm")
            gate, up = (u @ w[f"{at}mlp.{n}_proj"].T for n in ("gate", "up"))
            x = x + (F.silu(gate) * up) @ w[at + "mlp.down_proj"].T
        return x[-1:]

    outputs = {}  # by the numbering of the nested list
    layers = dict(enumerate(model.model.layers)) | {-1: model.model.embed_tokens}
    hooks = [
        layer.register_forward_hook(lambda _, __, out, index=index: outputs.update({index: out[0]}))
        for index, layer in layers.items()
    ]
    model(torch.tensor([tokens[: position + 1]]))
    for hook in hooks:
        hook.remove()
    listed = config["eagle_config"]["eagle_aux_hidden_state_layer_ids"]
    by_layer = [outputs[index] for index in listed]
    if config["fc_norm"]:
        by_layer = [norm(state, f"fc_norm.{index}") for index, state in enumerate(by_layer)]
    aux_states = torch.cat(by_layer, dim=1)
    if config["norm_before_fc"]:
        aux_states = norm(aux_states, "input_norm")
    states = aux_states @ w["fc"].T
    table = w.get("embed_tokens", model.model.embed_tokens.weight)
    for _ in range(depth + 1):
        last = drafter_layers(states, table[tokens[1 : len(states) + 1]])
        states = torch.cat([states, norm(last, "norm") if config["norm_output"] else last])
    return (norm(last, "norm") @ w["lm_head"].T)[0]


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_training_decoding_and_the_paper_agree(
    target_folder, tmp_path, monkeypatch, variant, kernels
):
    monkeypatch.setattr(unrolled, "_QUERIES", 8)
    source = TargetSource(target_folder, DeviceConfig(device="cpu", kernels=kernels))
    target, model = source.load(), tiny.reference(target_folder)
    trainable = tiny.make_trainable(target, **VARIANTS[variant])
    folder = tiny.save_trainable(trainable, target, tmp_path)
    drafter = open_drafter(folder, source, False).load(target)
    assert drafter.vocabulary.tolist() == trainable.vocabulary.tolist()

    def as_in_the_paper(decoded, *place):
        torch.testing.assert_close(
            decoded, paper_logits(folder, model, *place), atol=5e-4, rtol=1e-4
        )

    tiny.assert_decodes_as_trained(trainable, drafter, target, as_in_the_paper)


def test_with_latent_attention_it_decodes_exactly_with_the_papers_logits(tmp_path):
    target_folder = tiny.make_target(tmp_path / "target")
    tiny.remove_end_tokens(target_folder)
    target, model = tiny.load_target(target_folder), tiny.reference(target_folder)
    trainable = tiny.make_trainable(target, decoder_type="mla", draft_vocab_size=tiny.VOCABULARY)
    folder = tiny.save_trainable(trainable, target, tmp_path / "drafter")

    def reference(text, path):
        return paper_logits(folder, model, text + path, len(text) - 2, len(path))

    steered.assert_decodes_exactly(target_folder, folder, reference, forks=True, batches=True)


@pytest.mark.parametrize("steps", [1, 3])
def test_the_loss_is_decayed_soft_cross_entropy_on_answer_tokens(
    target, target_folder, tmp_path, steps
):
    options = {"loss_decay": 0.5, "teacher_sharpness": 1, "feature_loss": 0, "ttt_steps": steps}
    trainable, model = tiny.make_trainable(target, **options), tiny.reference(target_folder)
    folder = tiny.save_trainable(trainable, target, tmp_path)
    batch = tiny.packed(target, trainable.aux_layers)

    def cross_entropy(tokens, position, step):
        teacher = model(torch.tensor([tokens[: position + step + 2]])).logits[
            0, -1, trainable.vocabulary
        ]
        return F.cross_entropy(
            paper_logits(folder, model, tokens, position, step), teacher.softmax(0)
        )

    with torch.no_grad():
        by_step = [
            torch.stack(
                [
                    cross_entropy(tokens, position, step)
                    for tokens, prompt in tiny.conversations()
                    for position in range(prompt - 1, len(tokens) - 2 - step)
                ]
            ).mean()
            for step in range(steps)
        ]
    expected = sum(0.5**step * loss for step, loss in enumerate(by_step))
    torch.testing.assert_close(trainable.loss(batch, progress=1.0), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        trainable.loss(batch, progress=0.0), by_step[0], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("step", range(4))
def test_mixing_replaces_the_stated_positions_within_each_conversation(step):
    lengths = [1, 2, 7, 40, 3]
    rows = torch.arange(53.0)[:, None]
    inputs, outputs, kept = rows.clone(), 1000 + rows, rows.clone()
    a, b, c = (
        mix_states(inputs, outputs, tiny.unfeatured(lengths, seed), step)[:, 0]
        for seed in (0, 0, 1)
    )
    assert torch.equal(inputs, kept) and torch.equal(a, b) and not torch.equal(a, c)
    replaced = a >= 1000
    assert torch.equal(a[replaced], 999 + rows[replaced, 0])
    for length, own in zip(lengths, replaced.split(lengths), strict=True):
        assert not own[0] and own.sum() == min(length - 1, max(1, length // (2**step + 1)))


def test_mixing_trains_a_drafter_and_differs_only_after_the_first_step(
    target, target_folder, prompts_file, tmp_path
):
    plain, mixing = (tiny.make_trainable(target, mix_hidden_states=on) for on in (False, True))
    batch = tiny.packed(target, plain.aux_layers)
    assert plain.loss(batch, 0.0) == mixing.loss(batch, 0.0)
    assert plain.loss(batch, 1.0) != mixing.loss(batch, 1.0)
    options = {"steps": 60, "answer_tokens": 21, "learning_rate": 0.01, "ttt_start": 0}
    train_drafter(target_folder, tmp_path, data=prompts_file, mix_hidden_states=True, **options)
    results = Engine.load(target_folder, tmp_path).generate_batch(
        tiny.PROMPTS, max_new_tokens=21, depth=3, width=1, suffix=False
    )
    assert sum(len(r.token_ids) - 1 for r in results) > 1.5 * sum(r.target_passes for r in results)


def test_eagle_1_and_parallel_heads_are_refused_by_name(target_folder, drafter_folder, copy_of):
    config = copy_of(drafter_folder) / "config.json"
    tiny.edit_json(config, eagle_config={"parallel_draft_step": 3})
    with pytest.raises(ForedraftError, match=r"parallel-draft heads.*EAGLE-3"):
        Engine.load(target_folder, config.parent)
    ours = ["eagle_config", "eagle_aux_hidden_state_layer_ids", "draft_vocab_size", "foredraft"]
    for name in ("LlamaForCausalLM", "EagleLlamaForCausalLM"):
        tiny.edit_json(config, drop=ours, architectures=[name])
        with pytest.raises(ForedraftError, match=r"is EAGLE-1.*EAGLE-3"):
            Engine.load(target_folder, config.parent)


def test_with_nothing_mixed_in_every_step_is_scored_on_the_same_tokens(
    target, tmp_path, monkeypatch
):
    monkeypatch.setattr("foredraft.methods.eagle3.loss.mix_states", lambda inputs, *_: inputs)
    trainable = tiny.make_trainable(target, mix_hidden_states=True)
    scored = []
    monkeypatch.setattr(trainable, "_distil", lambda states, *_: scored.append(states) or 0)
    trainable.loss(tiny.packed(target, trainable.aux_layers), 1.0)
    assert len(scored[0]) == 3 and (scored[0] == scored[0][0]).all()


@pytest.mark.parametrize("variant", ["default", "narrow"])
@torch.no_grad()
def test_embeddings_in_place_of_ids(target, target_folder, tmp_path, variant):
    trainable = tiny.make_trainable(target, **VARIANTS[variant])
    tokens, _ = tiny.conversations()[0]
    model, ids = trainable.model, torch.tensor(tokens[1:])
    aux_states = tiny.features_of(target, tokens, trainable.aux_layers).aux_states
    embeds = model.embedding(target.embed)(ids)
    folder = tiny.save_trainable(trainable, target, tmp_path)
    standalone = DrafterModel.from_pretrained(folder)
    by_ids = standalone(ids[None], aux_states[None]).logits[0]
    expected = paper_logits(folder, tiny.reference(target_folder), tokens, 20, 0)
    torch.testing.assert_close(by_ids[20], expected, atol=5e-4, rtol=1e-4)
    embeds[10] = 1  # no token's
    by_embeds = standalone(hidden_states=aux_states[None], inputs_embeds=embeds[None]).logits[0]
    changed = (by_embeds - by_ids).abs().amax(1) > 1e-4
    assert not changed[:10].any() and changed[10]
