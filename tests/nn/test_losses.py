import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from foredraft.kernels.torch_losses import Distillation, token_losses
from foredraft.nn.losses import chunked, tiled_cross_entropy


def inputs(tokens, vocabulary):
    torch.manual_seed(0)
    states = torch.randn(3, tokens, 8, requires_grad=True)
    weights, teacher = torch.rand(3, tokens), torch.randn(tokens, 8)
    head = torch.randn(vocabulary, 8, requires_grad=True)

    def loss_of(chunk, rows):
        wanted = (teacher[rows] @ head.T).detach().softmax(-1)
        return -((wanted * (chunk @ head.T).log_softmax(-1)).sum(-1) * weights[:, rows]).sum()

    return loss_of, states, head


def test_chunks_give_the_plain_loss_and_gradients(monkeypatch):
    monkeypatch.setattr("foredraft.nn.losses.chunk_size", lambda _: 1500)
    loss_of, states, head = inputs(37, 50)
    loss, expected = chunked(loss_of, states, [head], 50), loss_of(states, slice(None))
    torch.testing.assert_close(loss, expected)
    gradients = [torch.autograd.grad(2 * each, [states, head]) for each in (loss, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rows", [5, 300])
def test_tiles_give_the_plain_loss_and_gradient(rows):
    torch.manual_seed(0)
    states, teacher = torch.randn(3, rows, 8, requires_grad=True), torch.randn(rows, 8)
    head, weights = torch.randn(2500, 8) + 3, torch.rand(3, rows) / rows
    wanted = (teacher @ head.T).softmax(-1)
    expected = -((wanted * (states @ head.T).log_softmax(-1)).sum(-1) * weights).sum()
    loss = tiled_cross_entropy(states, teacher, head, weights)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(2 * x, states) for x in (loss, expected)))


def test_no_tensor_is_near_tokens_by_vocabulary():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            sizes.append(out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    loss_of, states, head = inputs(128, 150_000)
    with Watch():
        chunked(loss_of, states, [head], len(head)).backward()
        tiled_cross_entropy(states, states[0], head, torch.ones(3, 128)).backward()
    assert 150_000 <= max(sizes) < 128 * 150_000 / 10


@pytest.mark.parametrize("kind", ["kl", "argmax", "hard", "lk-alpha", "lk-lambda"])
def test_each_loss_has_the_gradient_of_its_formula(kind):
    torch.manual_seed(0)
    logits, p = torch.randn(4, 9, requires_grad=True), (2 * torch.randn(4, 9)).softmax(-1)
    labels, log_q = torch.tensor([3, -1, 0, 8]), logits.log_softmax(-1)
    kl = F.kl_div(log_q, p, reduction="none").sum(-1)
    distance = (log_q.exp() - p).abs().sum(-1) / 2
    share = torch.exp(-3 * (1 - distance.detach()))
    expected = {
        "kl": kl,
        "argmax": F.cross_entropy(logits, p.argmax(-1), reduction="none"),
        "hard": F.cross_entropy(logits, labels, ignore_index=-1, reduction="none"),
        "lk-alpha": -(1 - distance).log(),
        "lk-lambda": share * kl + (1 - share) * distance,
    }[kind]
    found = token_losses(logits, p.log(), labels, Distillation(kind, 1.0, needs_acceptance=True))
    label_probs = [log_q[0, 3].exp(), torch.tensor(0.0), log_q[2, 0].exp(), log_q[3, 8].exp()]
    torch.testing.assert_close(found.label_probs, torch.stack(label_probs))
    torch.testing.assert_close(found.acceptance, 1 - distance)
    both = found.losses, expected
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sum(), logits, retain_graph=True) for x in both)
    )
