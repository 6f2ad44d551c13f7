"""Training, decoding and an independent reading of the saved files must give the same logits."""

import json
from contextlib import closing

import pytest
import tiny
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from foredraft.core.guess import Guess
from foredraft.core.layout import causal_rows
from foredraft.core.span import Span
from foredraft.data.features import FeatureStore
from foredraft.methods.store import open_drafter
from foredraft.nn import unroll
from foredraft.targets.source import Placement, TargetSource

DEPTH = 3
VARIANTS = {
    "default": {},
    "original": {"fc_norm": False, "draft_vocab_size": tiny.VOCABULARY},
    "3.1": {"norm_output": True, "taps": (1, 3)},
    "speculators": {"fc_norm": False, "norm_before_fc": True, "norm_before_residual": True},
    "partial-rope": {"rope_parameters": {"rope_theta": 50, "partial_rotary_factor": 0.5}},
    "three-layers": {"layers": 3, "taps": (4,)},
}


def conversations():
    generator = torch.Generator().manual_seed(0)
    sizes = [(30, 11), (3, 1), (41, 30)]  # tokens, and how many are the prompt
    return [
        (torch.randint(tiny.VOCABULARY, (n,), generator=generator).tolist(), p) for n, p in sizes
    ]


def features_of(target, tokens, taps):
    return target.forward(tokens[:-1], causal_rows(0, 0, len(tokens) - 1), taps)


def packed(target, student, folder):
    with closing(FeatureStore(folder, torch.float32)) as store:
        for tokens, prompt in conversations():
            store.add(tokens, prompt, features_of(target, tokens, student.model.config.taps))
        return store.pack(store.conversations, torch.device("cpu"))


def paper_logits(folder, model, tokens, row, depth):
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

    def network(x, embeds):
        for index in range(config["num_hidden_layers"]):
            at = f"layers.{index}."
            u = norm(x, at + "hidden_norm")
            if index == 0:
                x = u if config["norm_before_residual"] else x
                u = torch.cat([norm(embeds, at + "input_layernorm"), u], dim=1)
            q, k, v = (heads(u, f"{at}self_attn.{n}_proj", n != "v") for n in "qkv")
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + mixed.transpose(0, 1).flatten(1) @ w[at + "self_attn.o_proj"].T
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
    model(torch.tensor([tokens[: row + 1]]))
    for hook in hooks:
        hook.remove()
    taps = [outputs[index] for index in config["eagle_config"]["eagle_aux_hidden_state_layer_ids"]]
    if config["fc_norm"]:
        taps = [norm(tap, f"fc_norm.{index}") for index, tap in enumerate(taps)]
    taps = torch.cat(taps, dim=1)
    states = (norm(taps, "input_norm") if config["norm_before_fc"] else taps) @ w["fc"].T
    for _ in range(depth + 1):
        last = network(states, model.model.embed_tokens(torch.tensor(tokens[1 : len(states) + 1])))
        states = torch.cat([states, norm(last, "norm") if config["norm_output"] else last])
    return (norm(last, "norm") @ w["lm_head"].T)[0]


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_training_decoding_and_the_paper_agree(
    target_folder, tmp_path, monkeypatch, variant, kernels
):
    monkeypatch.setattr(unroll, "_QUERIES", 8)
    source = TargetSource(target_folder, Placement(device="cpu", kernels=kernels))
    target, model = source.load(), tiny.reference(target_folder)
    student = tiny.make_student(target, **VARIANTS[variant])
    folder = tiny.save_student(student, target, tmp_path)
    drafter = open_drafter(folder, source, False).load(target)
    assert drafter.vocabulary.tolist() == student.vocabulary.tolist()
    batch = packed(target, student, tmp_path)
    trained = student.model.lm_head(student.unroll(student.model, batch, DEPTH))

    first = 0
    for tokens, prompt in conversations():
        features, heard = features_of(target, tokens, drafter.taps), 0
        drafter.reset(1)
        for row in range(prompt - 1, len(tokens) - 1, 3):
            drafter.observe({1: Span.cut(tokens, heard, features[heard : row + 1])})
            heard, guesses = row + 1, [Guess(1, tokens[row + 1])]
            for depth in range(min(DEPTH, len(tokens) - 1 - row)):
                decoded = drafter.expand(guesses)[-1]
                at = first + row - (prompt - 1)
                torch.testing.assert_close(decoded, trained[depth, at], atol=5e-4, rtol=1e-4)
                paper = paper_logits(folder, model, tokens, row, depth)
                torch.testing.assert_close(decoded, paper, atol=5e-4, rtol=1e-4)
                # The true token comes after a sibling that it must not see.
                given, true = guesses[-1].state, [*tokens, 0][row + depth + 2]
                guesses = [Guess(1, token, depth + 1, given=given) for token in (3, true)]
        first += len(tokens) - prompt


@pytest.mark.parametrize("steps", [1, 3])
def test_the_loss_is_decayed_soft_cross_entropy_on_answer_tokens(
    target, target_folder, tmp_path, steps
):
    options = {"loss_decay": 0.5, "teacher_sharpness": 1, "feature_loss": 0, "ttt_steps": steps}
    student, model = tiny.make_student(target, **options), tiny.reference(target_folder)
    folder, batch = tiny.save_student(student, target, tmp_path), packed(target, student, tmp_path)

    def cross_entropy(tokens, row, step):
        teacher = model(torch.tensor([tokens[: row + step + 2]])).logits[0, -1, student.vocabulary]
        return F.cross_entropy(paper_logits(folder, model, tokens, row, step), teacher.softmax(0))

    with torch.no_grad():
        by_step = [
            torch.stack(
                [
                    cross_entropy(tokens, row, step)
                    for tokens, prompt in conversations()
                    for row in range(prompt - 1, len(tokens) - 2 - step)
                ]
            ).mean()
            for step in range(steps)
        ]
    expected = sum(0.5**step * loss for step, loss in enumerate(by_step))
    torch.testing.assert_close(student.loss(batch, progress=1.0), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(student.loss(batch, progress=0.0), by_step[0], atol=1e-4, rtol=1e-4)
