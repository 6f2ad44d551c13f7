"""The conversations of one round, chosen from the store, as the usual trainer reads them."""

from collections.abc import Generator, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from foredraft.data.features.samples import Conversation, Sample
from foredraft.learn.store import StoreManifest, list_entries, read_conversation, read_states
from foredraft.train.statistics import EPOCHS_THAT_USE_DATA_UP

_OLDER_PER_NEW = 0.5  # draws of older conversations for each draw of a new one
_MAX_HELD_OUT = 64
_MAX_HELD_OUT_TOKENS = 16384  # they stay in memory. It is eight of the longest conversations


class ServedConversations:
    """A `Conversations` and a `FeatureSource` over the store as it is now.

    `training` is the whole round, with its repeats: each new conversation several times, and a
    sample of the older ones, so that the drafter does not forget them. `held_out` has the most
    recent of those that are never trained on.
    """

    def __init__(self, store: Path, learnt_through: int, max_tokens: int, seed: int) -> None:
        """Conversations with a serial number above `learnt_through` are new."""
        self.manifest = StoreManifest.read(store)
        self._store = store
        listed = list_entries(store)
        self.last_serial = max([learnt_through, *(entry.serial for entry in listed)])
        found = [(entry, read_conversation(store, entry)) for entry in listed]
        entries = [entry for entry, conversation in found if conversation]
        self._conversations = [conversation for _, conversation in found if conversation]
        self._entries = {entry.key: entry for entry in entries}
        self.lengths = np.array([len(each.tokens) for each in self._conversations], np.int64)

        is_held_out = np.array([entry.held_out for entry in entries], bool)
        is_new = np.array([entry.serial > learnt_through for entry in entries], bool)
        self._trainable = np.flatnonzero(~is_held_out)
        new = np.flatnonzero(~is_held_out & is_new)
        older = np.flatnonzero(~is_held_out & ~is_new)
        self.training = self._draw(new, older, max_tokens, np.random.default_rng(seed))
        trained_new = np.intersect1d(self.training, new)
        self.new_answer_tokens = sum(entries[index].answer_tokens for index in trained_new)

        # These are read once, so that two drafters meet the same whatever is evicted meanwhile.
        self._held_out_samples: dict[int, Sample] = {}  # by key
        self.held_out = self._load_held_out(np.flatnonzero(is_held_out)[::-1].tolist())

    def conversation(self, index: int) -> Conversation:
        return self._conversations[index]

    def fetch(self, wanted: Iterable[Conversation]) -> Generator[Sample | None, None, None]:
        for conversation in wanted:
            yield self._held_out_samples.get(conversation.key) or self._read(conversation)

    def token_counts(self, vocabulary: int, once_per_answer: bool = False) -> Tensor:
        """[vocabulary]: how often each token occurs in the answers that may be trained on."""
        counts = np.zeros(vocabulary, np.int64)
        for index in self._trainable:
            conversation = self._conversations[index]
            answer = np.array(conversation.tokens)[conversation.mask]
            np.add.at(counts, np.unique(answer) if once_per_answer else answer, 1)
        return torch.from_numpy(counts)

    def _draw(
        self, new: np.ndarray, older: np.ndarray, max_tokens: int, generator: np.random.Generator
    ) -> np.ndarray:
        """Past `max_tokens`, repeats are dropped first, and then a random part of the rest."""

        def epochs_of(indices: np.ndarray) -> np.ndarray:
            epochs = [generator.permutation(indices) for _ in range(EPOCHS_THAT_USE_DATA_UP)]
            return np.concatenate(epochs)

        draws = epochs_of(new)
        new_share = 1 / (1 + _OLDER_PER_NEW) if len(older) else 1
        draws = draws[self.lengths[draws].cumsum() <= new_share * max_tokens]
        return np.concatenate([draws, epochs_of(older)[: round(_OLDER_PER_NEW * len(draws))]])

    def _load_held_out(self, newest_first: Sequence[int]) -> np.ndarray:
        chosen: list[int] = []
        for index in newest_first:
            if len(chosen) == _MAX_HELD_OUT or self.lengths[chosen].sum() >= _MAX_HELD_OUT_TOKENS:
                break
            if sample := self._read(self._conversations[index]):
                self._held_out_samples[sample.conversation.key] = sample
                chosen.append(index)
        return np.array(chosen, np.int64)

    def _read(self, conversation: Conversation) -> Sample | None:
        states = read_states(self._store, self._entries[conversation.key])
        return None if states is None else Sample(conversation, states)
