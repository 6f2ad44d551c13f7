import pytest
import tiny
import torch

from foredraft.learn.vocabulary import follow_traffic
from foredraft.methods.checkpoint.store import open_drafter
from foredraft.targets.source import DeviceConfig, TargetSource


@pytest.mark.parametrize("is_trained", [False, True])
def test_common_tokens_get_rows_that_fit_the_head(is_trained, target, target_folder, tmp_path):
    """A trained head is here an affine map of the target's, so each right row is known."""
    torch.manual_seed(0)
    whole_head = target.head(torch.arange(tiny.VOCABULARY)).weight
    if is_trained:
        whole_head = whole_head @ (3 * torch.eye(56) + 0.1 * torch.randn(56, 56)) + 0.5
    trainable = tiny.make_trainable(target)
    old = trainable.vocabulary.tolist()
    trainable.model.lm_head.weight.data = whole_head[old]
    source = TargetSource(target_folder, DeviceConfig())
    checkpoint = open_drafter(tiny.save_trainable(trainable, target, tmp_path), source, None)

    common, rarer, single = sorted(set(range(tiny.VOCABULARY)) - set(old))[:3]
    counts = torch.zeros(tiny.VOCABULARY, dtype=torch.long)
    counts[[common, rarer, single, old[-1]]] = torch.tensor([9, 2, 1, 1])
    moved = follow_traffic(checkpoint, target, counts)
    expected = sorted({*old, common, rarer} - set(old[-3:-1]))
    assert moved.vocabulary.tolist() == expected
    head = moved.stored["lm_head.weight"].read()
    torch.testing.assert_close(head, whole_head[expected], atol=2e-3, rtol=0)
    kept = [row for row, token in enumerate(expected) if token in old]
    assert head[kept].equal(whole_head[expected][kept])
    resumed = moved.trainable(target, moved.objective())
    assert resumed.model.lm_head.weight.requires_grad == is_trained

    flood = torch.full((tiny.VOCABULARY,), 50).index_fill(0, torch.tensor(old), 0)
    changed = set(follow_traffic(checkpoint, target, flood).vocabulary.tolist()) - set(old)
    assert len(changed) == 200 // 8
