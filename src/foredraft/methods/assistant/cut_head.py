"""A draft model's LM head, cut to the likely tokens and to those of each request's text.

A small model's head is a fifth of its weights or more, and most of its rows are for rare tokens. A
tokenizer numbers its merges by falling frequency, so the low ids are the likely ones, and no corpus
is needed to find them. A rare token becomes likely once a text has it.

The whole head still runs where the cut would lose most: at a token that the cut head is unsure of,
and in a text that keeps bringing new rare tokens, as one in another language does.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.kernels.quantized import stack
from foredraft.kernels.rounding import can_round_to_blocks, round_to_blocks
from foredraft.targets.interface import Target, TargetSpec

_MIN_LOW_IDS = 16384  # with SmolLM2, these and the text's own are 96% of an English answer
_LOW_ID_SHARE = 0.25  # of a larger vocabulary
# Where the head is a smaller share of the weights, the cut saves less time than its misses cost.
_MIN_HEAD_SHARE = 0.15
_BITS = 5  # with 4, the head alone loses as much as the cut does
_ROWS_AT_ONCE = 2048  # bounds the fp32 temporaries
_MIN_CONFIDENCE = 0.35  # the least probability of the cut head's best token at which it is trusted
_MAX_MISS_RATE = 0.1  # of a text's recent tokens that the cut head lacked when they came
_MISS_SMOOTHING = 0.02  # the weight of the newest token in that rate
_MAX_RARE_TOKENS = 1024  # of one text. Their rows are fp32, so more would undo the saving


@dataclass
class _Text:
    """The rare tokens of one request's text, which depend on nothing but that text."""

    rare_tokens: dict[int, None] = field(default_factory=dict)  # in the order of their arrival
    miss_rate: float = 0.0
    ids: Tensor | None = None  # [R]: those whose rows have been gathered
    rows: Tensor | None = None  # [R, H]

    @property
    def needs_whole_head(self) -> bool:
        return self.miss_rate > _MAX_MISS_RATE or len(self.rare_tokens) > _MAX_RARE_TOKENS


class CutHead:
    """Gives logits for the model's first `vocab_size` tokens, with -inf for those that are cut.

    So a column is still a token id, whatever the request, and sampling's noise needs no mapping.
    """

    def __init__(self, model: Target, tokenizer: Any, vocab_size: int) -> None:
        self._model = model
        self._vocab_size = vocab_size
        self._num_low_ids = _num_low_ids(vocab_size)
        high_ids = [
            token for token in _basic_tokens(tokenizer) if self._num_low_ids <= token < vocab_size
        ]
        self._high_ids = np.array(sorted(high_ids), dtype=np.int64)
        self._likely_high_ids = frozenset(high_ids)
        likely = torch.cat([torch.arange(self._num_low_ids), torch.from_numpy(self._high_ids)])
        parts = [
            round_to_blocks(model.head(ids).weight, _BITS) for ids in likely.split(_ROWS_AT_ONCE)
        ]
        self._matrix = model.kernels.pack(stack(parts), None, gated=False)
        self._texts: dict[int, _Text] = defaultdict(_Text)  # by slot

    @staticmethod
    def suits(model: Target, vocab_size: int) -> bool:
        """Whether this model's head can be cut, and is large enough for that to pay."""
        if not model.kernels.reads_blocks or vocab_size < 2 * _num_low_ids(vocab_size):
            return False
        head = model.head(torch.arange(1))
        is_large = _head_share(model.spec) >= _MIN_HEAD_SHARE
        return is_large and head.plain and can_round_to_blocks(head.weight, _BITS)

    def reset(self, slot: int) -> None:
        self._texts.pop(slot, None)

    def extend(self, slot: int, tokens: Sequence[int]) -> None:
        """Append committed tokens to the slot's text."""
        text = self._texts[slot]
        for token in tokens:
            text.miss_rate *= 1 - _MISS_SMOOTHING
            is_rare = self._num_low_ids <= token < self._vocab_size
            if is_rare and token not in self._likely_high_ids and token not in text.rare_tokens:
                text.rare_tokens[token] = None
                text.miss_rate += _MISS_SMOOTHING

    def __call__(self, final: Tensor, slots: Sequence[int]) -> Tensor:
        """Final hidden states [T, H], each of one slot's -> logits [T, vocab_size]."""
        rows_by_slot = defaultdict(list)
        for row, slot in enumerate(slots):
            rows_by_slot[slot].append(row)
        if all(self._texts[slot].needs_whole_head for slot in rows_by_slot):
            return self._whole_logits(final)

        logits = self._likely_logits(final)
        unsure_rows = []
        for slot, rows in rows_by_slot.items():
            text = self._texts[slot]
            if text.needs_whole_head:
                unsure_rows += rows
                continue
            if text.rare_tokens:
                own_final = final if len(rows) == len(final) else final[rows]
                ids, weight = self._rare_rows(text)
                cells = np.ix_(np.array(rows), ids.numpy())
                logits[cells] = F.linear(own_final, weight).numpy()
            # A request's first node is its likeliest. The others do not repay the whole head.
            if self._confidence(logits[rows[0]]) < _MIN_CONFIDENCE:
                unsure_rows += rows
        if len(unsure_rows) == len(final):
            return self._whole_logits(final)
        if unsure_rows:
            logits[unsure_rows] = self._whole_logits(final[unsure_rows]).numpy()
        return torch.from_numpy(logits)

    def _whole_logits(self, final: Tensor) -> Tensor:
        return self._model.logits(final)[:, : self._vocab_size].contiguous()

    def _likely_logits(self, final: Tensor) -> np.ndarray:
        """In NumPy, whose indexing costs a fraction of PyTorch's."""
        likely = self._model.kernels.linear(final, self._matrix, None, None).numpy()
        logits = np.empty((len(final), self._vocab_size), dtype=np.float32)
        logits[:, : self._num_low_ids] = likely[:, : self._num_low_ids]
        logits[:, self._num_low_ids :] = -np.inf
        logits[:, self._high_ids] = likely[:, self._num_low_ids :]
        return logits

    def _rare_rows(self, text: _Text) -> tuple[Tensor, Tensor]:
        """The text's rare tokens [R], and their rows of the head [R, H]."""
        num_gathered = 0 if text.ids is None else len(text.ids)
        if num_gathered < len(text.rare_tokens):
            text.ids = torch.tensor(list(text.rare_tokens))
            new_rows = self._model.head(text.ids[num_gathered:]).weight
            text.rows = new_rows if text.rows is None else torch.cat([text.rows, new_rows])
        assert text.ids is not None and text.rows is not None
        return text.ids, text.rows

    def _confidence(self, logits: np.ndarray) -> float:
        """The probability of the best token."""
        _, ((prob,),) = self._model.kernels.top_k(torch.from_numpy(logits[None]), 1)
        return prob


def _num_low_ids(vocab_size: int) -> int:
    return max(_MIN_LOW_IDS, int(_LOW_ID_SHARE * vocab_size))


def _basic_tokens(tokenizer: Any) -> set[int]:
    """The added tokens and the ASCII characters, which many tokenizers number last."""
    characters = ["\N{LOWER ONE EIGHTH BLOCK}", *map(chr, range(128))]  # SentencePiece's space
    ids = tokenizer.convert_tokens_to_ids(characters)
    return {*tokenizer.added_tokens_decoder, *(token for token in ids if token is not None)}


def _head_share(spec: TargetSpec) -> float:
    """The head's share of the weights that a token reads, taking the layers to be Llama's."""
    shape = spec.shape
    attention = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
    layers = spec.layers * (attention + 3 * shape.mlp_width)
    return spec.vocabulary / (spec.vocabulary + layers)
