"""Turning the user's speculative options into a `Proposer`."""

import logging
from functools import cache, cached_property

from foredraft.engine.config import DecodingConfig
from foredraft.engine.kv_cache_manager import KVCacheManager
from foredraft.engine.spec.adaptive_tree import AdaptiveTreePolicy
from foredraft.engine.spec.calibration import AcceptanceCalibrator
from foredraft.engine.spec.cost_model import AttentionCosts, PassCosts, measure_costs
from foredraft.engine.spec.fixed_trees import DynamicTree, fixed_tree_policy
from foredraft.engine.spec.proposer import Proposer, TreePolicy
from foredraft.methods.base import Drafter, Lookup
from foredraft.methods.registry import new_lookup, new_pool
from foredraft.targets.interface import Target

log = logging.getLogger(__name__)

_RELAXED_CHAIN_DEPTH = 3  # under relaxed acceptance, if the user gives no shape
_LOOKUP_OPTIONS = {"suffix", "suffix_threshold", "suffix_pool"}


class ProposerFactory:
    """Makes a proposer for each engine core, and keeps what should outlive one.

    That is the target's measured costs, the calibration of acceptance, and the suffix automaton's
    text of finished requests.
    """

    def __init__(self, target: Target, drafter: Drafter | None, kv_manager: KVCacheManager) -> None:
        self._target = target
        self._drafter = drafter
        self._kv_manager = kv_manager
        # Greedy and sampled requests accept draft tokens at different rates.
        self._calibrators = {greedy: AcceptanceCalibrator() for greedy in (True, False)}
        self._suffix_pool_of_size = cache(new_pool)
        self._warn_once = cache(log.warning)
        self._pass_costs: PassCosts | None = None

    def for_drafter(self, drafter: Drafter | None) -> "ProposerFactory":
        """A factory for another drafter. It keeps what does not depend on the drafter."""
        factory = ProposerFactory(self._target, drafter, self._kv_manager)
        factory._suffix_pool_of_size = self._suffix_pool_of_size
        factory._warn_once = self._warn_once
        factory._pass_costs = self._pass_costs
        return factory

    def new_proposer(self, options: DecodingConfig) -> Proposer:
        lookup = self._new_lookup(options)
        if options.relaxed_thinking:
            self._warn_once(
                "Relaxed acceptance is on, which is lossy: the text may not be the target's."
            )
        policy: TreePolicy
        calibrators = None
        if options.tree or options.sized or options.draft_schedule:
            branches = self._target.branches
            policy = fixed_tree_policy(options, self._drafter, branches, self._warn_once)
        elif options.relaxed_thinking:
            # The text now depends on the tree, so timings must not choose the tree.
            policy = DynamicTree(depth=_RELAXED_CHAIN_DEPTH, width=1, nodes=None)
        else:
            policy = self._adaptive_policy
            calibrators = self._calibrators
        return Proposer(self._target, self._drafter, lookup, policy, options.scratch, calibrators)

    def _new_lookup(self, options: DecodingConfig) -> Lookup | None:
        if not options.suffix:
            return None
        # Under relaxed acceptance, text copied by the lookup would feed on itself. So beside a
        # drafter, the lookup is used only if the user asks for it.
        asked_for = bool(options.model_fields_set & _LOOKUP_OPTIONS)
        if options.relaxed_thinking and self._drafter and not asked_for:
            return None
        pool = self._suffix_pool_of_size(options.suffix_pool) if options.suffix_pool else None
        return new_lookup(options.suffix_threshold, pool)

    @cached_property
    def _adaptive_policy(self) -> AdaptiveTreePolicy:
        """Made on first use, since it times the target."""
        if self._pass_costs is None:
            self._pass_costs = measure_costs(self._target, self._kv_manager)
        costs = self._pass_costs
        chains_only = not self._target.branches
        return AdaptiveTreePolicy(costs, AttentionCosts(self._target, costs), chains_only)
