"""Acceptance: which tokens of a verified draft tree become output."""

from collections.abc import Sequence

from torch import Tensor

from foredraft.core.sampling import SamplingOps
from foredraft.core.tree import Tree
from foredraft.engine.request import Choice, Pass, Request


def accept_path(
    request: Request,
    tree: Tree,
    logits: Tensor,
    choices: Sequence[Choice],
    offset: int,
    ops: SamplingOps,
) -> list[int]:
    """Walk down the tree while a child holds the token that the target samples.

    One token is emitted at each visited node, and the path of those nodes is returned, the root
    first. Every token is the target's own sample, so the output is that of plain decoding for any
    tree and at any temperature, with no rejection sampling. The last one usually has no node: it
    is the bonus token. Relaxed acceptance is the exception: it is lossy by design.

    `logits` [tokens, vocabulary] and their `choices` are the whole batch's, in which this tree's
    root has the index `offset`.
    """
    path = []
    node = 0
    while True:
        path.append(node)
        children = tree.children(node)  # token -> node
        index = offset + node
        token = request.sample_next(logits[index], choices[index], list(children), ops)
        if request.finish_reason or token not in children:
            break
        node = children[token]

    accepted = len(path) - 1
    if token in children:  # the request ended on a draft token
        accepted += 1
    request.passes.append(Pass(tree.depth, accepted, draft_tokens=len(tree.tokens) - 1))
    return path
