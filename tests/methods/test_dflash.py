"""DFlash against transformers' Qwen3 layers, which its reference is built from."""

import json
from dataclasses import replace

import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import Qwen3Config, Qwen3Model

from foredraft import Engine, ForedraftError, train_drafter
from foredraft.core.span import HiddenStates
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.methods.dflash.config import spread_aux_layers
from foredraft.methods.dflash.loss import dpace_weights
from foredraft.methods.dflash.model import DFlash
from foredraft.methods.registry import method_config_of
from foredraft.targets.source import DeviceConfig, TargetSource


def paper_logits(folder, model, tokens, position):
    """The logits of the block that follows `position`, computed from the saved files alone.

    The context skips each layer's norm, and is never updated.
    """
    config = json.loads((folder / "config.json").read_text())
    weights = load_file(folder / "model.safetensors")
    qwen = Qwen3Model(Qwen3Config(**config, attn_implementation="eager"))
    assert not qwen.load_state_dict(weights, strict=False).missing_keys[1:]  # all but the embedding

    length = position + 1
    states = model(torch.tensor([tokens[:length]]), output_hidden_states=True).hidden_states
    aux_states = torch.cat([states[layer + 1][0] for layer in config["target_layer_ids"]], dim=1)
    context = torch.nn.functional.rms_norm(
        aux_states @ weights["fc.weight"].T, [56], weights["hidden_norm.weight"], 1e-6
    )
    mask_token = config["dflash_config"]["mask_token_id"]
    block = [tokens[length]] + [mask_token] * (config["block_size"] - 1)
    positions = torch.arange(length + len(block))
    mask = torch.where(positions[:, None] - positions < (config["sliding_window"] or 999), 0, -1e9)

    x = model.model.embed_tokens(torch.tensor(block))
    for layer in qwen.layers:
        both = torch.cat([context, layer.input_layernorm(x)])[None]
        mixed = layer.self_attn(both, qwen.rotary_emb(both, positions[None]), mask[None, None])[0]
        x = x + mixed[0, length:]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    logits = qwen.norm(x) @ weights.get("lm_head.weight", model.lm_head.weight).T
    if not config.get("sample_from_anchor"):
        return logits[1:]
    previous = weights["markov_head.markov_w1.weight"][tokens[length : length + len(block)]]
    return logits + previous @ weights["markov_head.markov_w2.weight"].T


@pytest.mark.parametrize(
    "options", [{}, {"sliding_window": 9, "draft_vocab_size": 260}, {"markov_rank": 4}]
)
@torch.no_grad()
def test_training_logits_are_the_papers(target, target_folder, tmp_path, options):
    trainable = tiny.make_trainable(target, method="dflash", layers=2, taps=(1, 3), **options)
    folder = tiny.save_trainable(trainable, target, tmp_path)
    model = tiny.reference(target_folder)
    batch = tiny.packed(target, (1, 3))
    trained = torch.cat([*trainable.logits(trainable.model, batch, trainable.max_depth)], dim=1)
    tokens, prompt = tiny.conversations()[0]
    for position in range(prompt - 1, len(tokens) - 5, 4):
        expected = paper_logits(folder, model, tokens, position)
        torch.testing.assert_close(
            trained[:, position - prompt + 1], expected, atol=5e-4, rtol=1e-4
        )


@torch.no_grad()
def test_a_block_sees_nothing_from_its_anchor_on(target):
    trainable = tiny.make_trainable(target, method="dflash")
    batch = tiny.packed(target, (3,))
    before = trainable.unroll(trainable.model, batch, 3)

    block = 5
    anchor = batch.scored[block] + 1
    aux_states = batch.features.aux_states.clone()
    aux_states[anchor:] = torch.randn_like(aux_states[anchor:])
    next_tokens = batch.next_tokens.clone()
    next_tokens[anchor:] = 9
    hidden_states = HiddenStates(aux_states, batch.features.final)
    changed = replace(batch, features=hidden_states, next_tokens=next_tokens)

    moved = (trainable.unroll(trainable.model, changed, 3) - before).abs().amax((0, 2))
    assert moved[: block + 1].max() < 1e-5
    assert moved[block + 1] > 0.01


def test_dpace_weights_by_hand():
    label_probs = torch.tensor([[1.0, 0.0], [0.5, 0.0], [0.0, 0.9]])
    valid = torch.tensor([[True, True], [True, True], [True, False]])
    expected = [[1 + 0.75 + 0.375, 0.5 + 0.25], [0.75 + 0.375, 0.25], [0.375, 0.0]]
    assert dpace_weights(label_probs, valid).tolist() == expected


@pytest.mark.parametrize(
    ("width", "layers", "aux_layers", "unnamed"),
    [(32, 1, (6, 9, 11), (2, 10)), (2048, 5, (2, 4, 6, 8, 10), (2, 4, 6, 8, 10))],
)
def test_defaults_follow_the_width_and_dumps_keep_other_tools_aux_layers(
    tmp_path, width, layers, aux_layers, unnamed
):
    folder = tiny.make_target(tmp_path, hidden_size=width, num_hidden_layers=12)
    source = TargetSource(folder, DeviceConfig())
    method_config = method_config_of("dflash", {})
    trainable = method_config.trainable(
        source, source.load_embedding_and_head(), torch.rand(tiny.VOCABULARY)
    )
    assert len(trainable.model.config.windows) == layers
    assert method_config.prepare(source) == aux_layers
    assert method_config.for_unnamed_aux_layers(source).prepare(source) == unnamed


def test_spread_aux_layers_are_the_engines_and_never_repeat(target_folder, tmp_path):
    assert [layer - 1 for layer in spread_aux_layers(5, 36)] == [1, 9, 17, 25, 33]
    assert [layer - 1 for layer in spread_aux_layers(5, 30)] == [1, 8, 14, 20, 27]
    with pytest.raises(ForedraftError, match="3 draft layers would repeat a tap in the 4 layers"):
        train_drafter(target_folder, tmp_path, method="dflash", layers=3)


@pytest.mark.parametrize(
    ("vocabulary", "given", "token"), [(260, {}, 0), (300, {}, 260), (300, {"mask_token_id": 7}, 7)]
)
def test_the_mask_token(tmp_path, vocabulary, given, token):
    source = TargetSource(tiny.make_target(tmp_path, vocab_size=vocabulary), DeviceConfig())
    trainable = method_config_of("dflash", given).trainable(
        source, source.load_embedding_and_head(), torch.rand(vocabulary)
    )
    assert trainable.export()[0]["dflash_config"]["mask_token_id"] == token


def test_the_confidence_head_shapes_the_tree(target, target_folder, tmp_path):
    """If it expects draft tokens to be rejected, the tree stays shallow."""
    trainable = tiny.make_trainable(target, method="dflash", markov_rank=4, confidence_head=True)
    head = trainable.model.confidence_head.proj
    depths = []
    for bias in (20.0, -20.0):
        head.weight.data.zero_()
        head.bias.data.fill_(bias)
        engine = Engine.load(target_folder, tiny.save_trainable(trainable, target, tmp_path))
        depths.append(tiny.depths(engine, "hi", nodes=40, suffix=False, max_new_tokens=9)[0][0])
    assert depths[0] > depths[1] == 1


SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (SLIDING, {"windows": (9, None), "causal": (0,)}),
        (SLIDING | {"is_causal": False}, {"windows": (9, None)}),
        ({"dflash_config": {"use_swa": True, "swa_window_size": 9}}, {"windows": (9, 9)}),
        ({"dflash_config": {"causal": True}}, {"causal": (0, 1)}),
        ({"architectures": ["Qwen3DSparkModel"]}, {"sample_from_anchor": True}),
    ],
)
def test_other_trainers_settings_are_honoured(target_folder, tmp_path, written, meant, kernels):
    source = TargetSource(target_folder, DeviceConfig(device="cpu", kernels=kernels))
    target = source.load()
    trainable = tiny.make_trainable(target, method="dflash", layers=2, taps=(1, 3))
    folder = tiny.save_trainable(trainable, target, tmp_path)
    tiny.edit_json(
        folder / "config.json", drop=["is_causal", "dflash_config", "sample_from_anchor"]
    )
    tiny.edit_json(folder / "config.json", **written)
    table = target.embed(torch.arange(tiny.VOCABULARY))
    tiny.edit_tensors(folder, lambda tensors: tensors.update({"embed_tokens.weight": table}))

    weights = trainable.model.state_dict()
    trainable.model = DFlash(replace(trainable.model.config, **meant))
    trainable.model.load_state_dict(weights)
    drafter = open_drafter(folder, source, False).load(target)
    tiny.assert_decodes_as_trained(trainable, drafter, target)


@pytest.mark.parametrize(("given", "block"), [({}, 4), ({"block_size": 9}, 9)])
def test_a_window_must_be_longer_than_the_block_in_use(target_folder, given, block):
    source = TargetSource(target_folder, DeviceConfig(device="cpu"))
    assert method_config_of("dflash", given | {"sliding_window": block + 1}).prepare(source)
    with pytest.raises(ForedraftError, match=f"above the block of {block}"):
        method_config_of("dflash", given | {"sliding_window": block}).prepare(source)
