"""Wiring a target, a drafter and the user's options into a loop."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache, cached_property
from pathlib import Path

from foredraft.core.errors import ForedraftError
from foredraft.data.chat import Chat
from foredraft.data.prompts import encode_prompt
from foredraft.data.rows import Example
from foredraft.data.text import TextStream
from foredraft.engine.costs import measure_costs
from foredraft.engine.loop import Loop
from foredraft.engine.odds import Odds
from foredraft.engine.options import Decoding
from foredraft.engine.planner import Planner
from foredraft.engine.proposer import Policy, Proposer
from foredraft.engine.relaxed import Relaxed, think_tokens
from foredraft.engine.request import Request
from foredraft.engine.shapes import BestFirstTree, DynamicTree, Scheduled, StaticTree
from foredraft.engine.slots import Slots
from foredraft.methods.interface import Drafter
from foredraft.methods.registry import LOOKUP_NAME, MethodOptions, new_lookup, new_pool, options_for
from foredraft.methods.store import open_drafter
from foredraft.targets.interface import Target
from foredraft.targets.source import Placement, TargetSource

log = logging.getLogger(__name__)

_RELAXED_DEPTH = 3


class Loading(Placement, MethodOptions):
    """Where and how the target runs."""

    allow_other_target: bool = False
    """Use a drafter that was trained for other weights of the same shape, such as a fine-tune."""


class Setup:
    """Everything that can be checked before the target's weights are read."""

    def __init__(self, target: str | Path, drafter: str | Path | None, loading: Loading) -> None:
        self.source = TargetSource(target, loading)
        self.chat = Chat(self.source)
        self.drafts = drafter is not None
        self._saved, self._neural = None, drafter not in (None, LOOKUP_NAME)
        if drafter is not None and self._neural:
            self._saved = open_drafter(drafter, self.source, loading.allow_other_target, loading)
        else:
            options_for(None, loading)

    def requests(self, rows: Sequence[Example], options: Decoding) -> list[Request]:
        self._check_tree(options)
        context, requests = self.source.spec.context, []
        markers = None
        if options.relaxed_thinking:
            markers = think_tokens(options, self.chat, self.source.spec.vocabulary)
        for index, row in enumerate(rows):
            tokens, media = encode_prompt(row, self.chat, options.chat_template_kwargs)
            if len(tokens) >= context:
                raise ForedraftError(
                    f"{row.where} has {len(tokens)} tokens, which leaves no room in the model's "
                    f"context of {context}; shorten it"
                )
            limit = min(context, len(tokens) + options.max_new_tokens)
            text = TextStream(self.chat.decode, options.stop)
            sampler, ends = options.sampler(index), self.chat.end_tokens
            relaxed = markers and Relaxed(options.relaxed_top_k, options.relaxed_delta, *markers)
            requests.append(Request(tokens, limit, sampler, ends, text, None, media, relaxed))
        return requests

    def load(self) -> "Runner":
        target = self.source.load()
        saved, self._saved = self._saved, None  # it may hold large, converted tensors
        return Runner(self, target, saved.load(target) if saved else None)

    def _check_tree(self, options: Decoding) -> None:
        if not self.drafts:
            for name in options.drafting_flags:
                raise ForedraftError(f"{name} was given but no drafter; add --drafter")
        elif not self._neural and not options.suffix:
            raise ForedraftError(f"--no-suffix leaves --drafter {LOOKUP_NAME} nothing; drop one")
        elif not self._neural and (options.tree or (options.width or 1) > 1):
            raise ForedraftError(
                f"--drafter {LOOKUP_NAME} guesses only a chain; size it with --depth or --nodes"
            )


class Runner:
    def __init__(self, setup: Setup, target: Target, drafter: Drafter | None) -> None:
        self.setup, self.target, self.drafter = setup, target, drafter
        self.slots = Slots(target)
        self._odds: dict[bool, Odds] = {}  # greedy and sampled guesses are calibrated apart
        self._pools = cache(new_pool)  # by size; they outlive a call
        self._warn = cache(log.warning)  # each only once

    def loop(self, options: Decoding, drafting: bool = True) -> Loop:
        drafting = drafting and self.setup.drafts and options.nodes != 0
        proposer = self._proposer(options) if drafting else None
        return Loop(self.target, self.slots, options.batch_size, proposer)

    def run(self, requests: Sequence[Request], options: Decoding) -> Iterator[Request]:
        """Yield the requests in order, each as soon as it is finished."""
        with closing(self.loop(options)) as loop:
            loop.waiting += requests
            for request in requests:
                while not request.finish_reason:
                    loop.step()
                yield request

    def stream(self, request: Request, options: Decoding) -> Iterator[str]:
        assert request.text
        with closing(self.loop(options)) as loop:
            loop.waiting.append(request)
            while not request.finish_reason:
                loop.step()
                if piece := request.text.take():
                    yield piece

    def _proposer(self, options: Decoding) -> Proposer:
        lookup = None
        # Loosely accepted copies would feed on themselves, so that merge must be asked for.
        asked = options.model_fields_set & {"suffix", "suffix_threshold", "suffix_pool"}
        if options.suffix and (asked or not (options.relaxed_thinking and self.drafter)):
            pool = self._pools(options.suffix_pool) if options.suffix_pool else None
            lookup = new_lookup(options.suffix_threshold, pool)
        if options.relaxed_thinking:
            self._warn(
                "Relaxed acceptance is on, which is lossy: the text may not be the target's."
            )
        sources = self.target, self.drafter, lookup
        if options.tree or options.sized or options.draft_schedule:
            return Proposer(*sources, self._shape(options))
        if (
            options.relaxed_thinking
        ):  # the text now depends on the tree, so the clock must not pick it
            return Proposer(*sources, DynamicTree(_RELAXED_DEPTH, 1, None))
        odds = self._odds.setdefault(options.sampler(0).greedy, Odds())
        return Proposer(*sources, self._planner, learning=odds)

    def _shape(self, options: Decoding) -> Policy:
        drafter, schedule = self.drafter, options.draft_schedule or {}
        tree, width = options.tree, options.width if drafter else 1
        if not self.target.branches:
            if (width or 1) > 1 or any(map(any, tree or ())):
                self._warn("This target verifies only chains, so the tree keeps its best branch.")
            tree, width = tree and [[0] * len(path) for path in tree], 1
        deepest = max([options.depth or 0, *map(len, tree or ()), *schedule.values()])
        if drafter and drafter.max_depth and deepest > drafter.max_depth:
            self._warn("This drafter guesses at most %d tokens ahead.", drafter.max_depth)

        def sized(depth: int | None, width: int | None) -> Policy:
            if drafter and drafter.parallel and not width:
                return BestFirstTree(depth, options.nodes)
            return DynamicTree(depth, width, options.nodes)

        if schedule:
            width = width or (None if options.nodes else 1)
            return Scheduled({n: sized(d, width) if d else None for n, d in schedule.items()})
        return StaticTree(tree) if tree else sized(options.depth, width)

    @cached_property
    def _planner(self) -> Planner:
        return Planner(measure_costs(self.target, self.slots), chains=not self.target.branches)
