"""`Penalties` for every node of a batch of trees at once, in fixed shapes.

The host lists the K token ids that a request's text or its bias touches. A node's text is that
text and the node's path, so the device adds the tree's own tokens to the list.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foredraft.engine.request import Request

_Array = NDArray[Any]

_MIN_IDS = 256  # K is this times a power of two, and each K has graphs of its own


def penalty_arrays(
    requests: Sequence[Request], batch_size: int, vocabulary: int
) -> tuple[_Array, _Array, _Array]:
    """Ids [B, K], their terms [B, K, 3], and the requests' rates [B, 3]. With no penalty, K is 0.

    An id's terms are whether the text has it, how often the answer does, and its bias. The rates
    are the repetition, presence and frequency penalties.
    """
    listed = {
        row: _ids_and_terms(request, vocabulary)
        for row, request in enumerate(requests)
        if request.penalties
    }
    width = _MIN_IDS if listed else 0
    while any(len(ids) > width for ids, _ in listed.values()):
        width *= 2
    all_ids = np.zeros((batch_size, width), np.int64)
    all_terms = np.zeros((batch_size, width, 3), np.float32)
    rates = np.tile(np.array([1, 0, 0], np.float32), (batch_size, 1))
    for row, (ids, terms) in listed.items():
        # Padding repeats the last id with its terms, so that its logit gets the same value twice.
        padded = np.minimum(np.arange(width), len(ids) - 1)
        all_ids[row] = ids[padded]
        all_terms[row] = terms[padded]
        penalties = requests[row].penalties
        assert penalties
        rates[row] = penalties.repetition, penalties.presence, penalties.frequency
    return all_ids, all_terms, rates


def _ids_and_terms(request: Request, vocabulary: int) -> tuple[_Array, _Array]:
    assert request.penalties
    bias = request.penalties.bias
    text = np.minimum(request.tokens, vocabulary - 1)
    biased = np.array(list(bias), np.int64)
    ids = np.union1d(text, biased)
    terms = np.zeros((len(ids), 3), np.float32)
    places = ids.searchsorted(text)
    terms[places, 0] = 1
    terms[:, 1] = np.bincount(places[request.prompt_length :], minlength=len(ids))
    terms[ids.searchsorted(biased), 2] = list(bias.values())
    return ids, terms


def penalize(
    logits: Tensor, tokens: Tensor, ancestors: Tensor, ids: Tensor, terms: Tensor, rates: Tensor
) -> Tensor:
    """`Penalties.apply` for logits [B, N, V], after nodes with these `tokens` [B, N].

    `ancestors` [B, N, N] is the tree's mask. The rest are from `penalty_arrays`.
    """
    is_listed, places = (tokens[:, :, None] == ids[:, None]).max(2)
    tree_terms = terms.gather(1, places[:, :, None].expand(-1, -1, 3)) * is_listed[:, :, None]
    ids = torch.cat([ids, tokens], dim=1)  # [B, K + N]
    in_text, in_answer, bias = torch.cat([terms, tree_terms], dim=1)[:, None].unbind(3)
    # The root is left out, since the request's text ends with it.
    is_id = tokens[:, 1:, None] == ids[:, None]
    on_path = ancestors[:, :, 1:].float() @ is_id.float()  # [B, N, K + N]
    counts = in_answer + on_path

    repetition, presence, frequency = rates[:, None, None].unbind(3)
    logits = logits.float()
    columns = ids[:, None].expand(-1, logits.shape[1], -1)
    values = logits.gather(2, columns)
    repeated = torch.where(values > 0, values / repetition, values * repetition)
    values = torch.where(in_text + on_path > 0, repeated, values)
    values = torch.where(counts > 0, values - (presence + frequency * counts), values)
    return logits.scatter_(2, columns, values + bias)
