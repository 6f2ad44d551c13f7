import torch
from torch.utils._python_dispatch import TorchDispatchMode

from foredraft.nn.losses import Head, distill


def inputs(tokens, vocabulary):
    torch.manual_seed(0)
    states = torch.randn(3, tokens, 8, requires_grad=True)
    return states, torch.rand(3, tokens), torch.randn(tokens, 8), Head(torch.randn(vocabulary, 8))


def test_chunks_give_the_plain_loss_and_gradient():
    states, weights, teacher, head = inputs(37, 50)
    head = Head(head.weight, bias=torch.randn(50), cap=4.0, offset=torch.randn(50))
    labels = (1.5 * (4 * ((teacher @ head.weight.T + head.bias) / 4).tanh() + head.offset)).softmax(
        -1
    )
    expected = -((labels * (states @ head.weight.T).log_softmax(-1)).sum(-1) * weights).sum()
    loss = distill(states, weights, teacher, head, sharpness=1.5, chunk_logits=500)
    torch.testing.assert_close(loss, expected)
    gradients = [torch.autograd.grad(2 * each, states) for each in (loss, expected)]
    torch.testing.assert_close(*gradients)


def test_no_tensor_is_near_tokens_by_vocabulary():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            sizes.append(out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    with Watch():
        distill(*inputs(128, 150_000)).backward()
    assert 150_000 <= max(sizes) < 128 * 150_000 / 10
