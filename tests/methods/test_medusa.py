import pytest
import tiny
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from foredraft.methods.registry import method_config_of
from foredraft.targets.source import DeviceConfig, TargetSource


def test_head_i_is_taught_the_token_i_plus_2_ahead(target, target_folder, tmp_path):
    options = {"loss": "hard", "loss_decay": 0.5, "feature_loss": 0, "draft_vocab_size": 260}
    trainable = tiny.make_trainable(target, method="medusa", **options)
    model = tiny.reference(target_folder)
    weights = load_file(tiny.save_trainable(trainable, target, tmp_path) / "model.safetensors")
    expected = 0
    for head in range(3):
        losses = []
        for tokens, prompt in tiny.conversations():
            x = model.model(torch.tensor([tokens])).last_hidden_state[0, prompt - 1 : -head - 2]
            block = f"blocks.{head}.layers.0."
            x = x + F.silu(F.linear(x, weights[block + "weight"], weights[block + "bias"]))
            labels = torch.tensor(tokens[prompt + head + 1 :], dtype=torch.long)
            logits = x @ weights[f"lm_heads.{head}.weight"].T
            losses += F.cross_entropy(logits, labels, reduction="none")
        expected += 0.5**head * torch.stack(losses).mean().item()
    loss = trainable.loss(tiny.packed(target, ()), 0.0)
    assert loss.item() == pytest.approx(expected, rel=1e-4)


@torch.no_grad()
def test_a_new_head_is_the_targets(target, target_folder):
    source = TargetSource(target_folder, DeviceConfig())
    batch = tiny.packed(target, ())
    trainable = method_config_of("medusa", {}).trainable(source, target, torch.rand(260))
    expected = target.logits(batch.features.final[batch.scored]).expand(3, -1, -1)
    torch.testing.assert_close(
        next(trainable.logits(trainable.model, batch, 3)), expected, atol=1e-4, rtol=1e-4
    )
