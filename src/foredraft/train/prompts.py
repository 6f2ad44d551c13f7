"""Where training prompts come from: a file, or the target itself."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator

from foredraft.core.errors import ForedraftError
from foredraft.core.sampling import Sampler, derive_seed
from foredraft.data.chat import Chat, Encoded
from foredraft.data.images import image_sources
from foredraft.data.prompts import PromptRow, read_prompts
from foredraft.engine.request import Request
from foredraft.train.options import Training

_USER_TURN_TOKENS, _OPENING_TOKENS = 96, 24  # written with a chat template, and without one


class PromptSupply:
    """Yields a prompt to answer, or a request in which the target writes a prompt."""

    def __init__(self, chat: Chat, options: Training, context: int) -> None:
        self.skipped: Counter[str] = Counter()
        self.max_length = min(options.max_length, context)
        self._longest = self.max_length - max(2, min(options.answer_tokens, self.max_length // 4))
        self._chat, self._options = chat, options
        self._seen: set[int] = set()
        self._rejection = ""
        self.available: int | None = None
        supply = self._from_file() if options.data else self._from_target()
        # Drawn now, so that an unusable source fails before the target is loaded.
        first = list(itertools.islice(supply, 2))
        if len(first) < 2:
            raise ForedraftError(
                f"{options.data} has {len(first)} usable prompts, and training needs two or more; "
                + (self._rejection or "add prompts, or raise --max-length if they are long")
            )
        self._supply = itertools.chain(first, supply)

    def next(self) -> Encoded | Request | None:
        return next(self._supply, None)

    def written(self, request: Request) -> Encoded | None:
        """The prompt that a request from `next` wrote, if it is usable."""
        turn = [token for token in request.new_tokens if token not in request.end_tokens]
        text = self._chat.decode(turn).strip()
        if not text:
            self.skipped["empty"] += 1
            return None
        return self._accept(PromptRow(text, "a written prompt"))

    def _from_file(self) -> Iterator[Encoded | Request]:
        assert self._options.data
        rows = read_prompts(self._options.data)
        self.available = len(rows)
        random.Random(self._options.seed).shuffle(rows)
        return filter(None, map(self._accept, rows))

    def _from_target(self) -> Iterator[Encoded | Request]:
        opening, ends = self._chat.user_turn(self._options.chat_template_kwargs)
        size = _USER_TURN_TOKENS if self._chat.has_template else _OPENING_TOKENS
        # The template adds a few tokens after the turn.
        limit = min(len(opening) + size, (len(opening) + self._longest) // 2)
        if limit <= len(opening):
            raise ForedraftError(
                f"the chat template alone takes {len(opening)} tokens; raise --max-length"
            )
        for index in itertools.count():
            seed = derive_seed(self._options.seed, -1 - index)
            sampler = Sampler(1.0, top_p=0.95, seed=seed)
            yield Request(list(opening), limit, sampler, ends, features=[])

    def _accept(self, row: PromptRow) -> Encoded | None:
        images = image_sources(row.prompt)
        try:
            encoded = row.encode(self._chat, self._options.chat_template_kwargs)
        except ForedraftError as error:
            self._rejection = self._rejection or str(error)
            self.skipped[
                "with an unusable image" if images else "rejected by the chat template"
            ] += 1
            return None
        if len(encoded.tokens) > self._longest:
            self.skipped["too long"] += 1
        elif (key := hash((*encoded.tokens, *map(str, images)))) in self._seen:
            self.skipped["repeated"] += 1  # it could land on both sides of the held-out split
        else:
            self._seen.add(key)
            return encoded
        return None
