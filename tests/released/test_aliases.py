"""What a plug-in defines under a name of release 0.1.0, foredraft finds under today's."""

import torch

from foredraft.core.draft_node import DraftNode
from foredraft.core.span import HiddenStates
from foredraft.targets.source import DeviceConfig, TargetSource


def test_members_that_a_plug_in_defines():
    from foredraft.methods.interface import Drafter, Method, Recipe
    from foredraft.methods.network import Network

    class OldDrafter(Drafter):
        def __init__(self):
            self.taps = (1, 2)

    class OldRecipe(Recipe):
        taps: tuple[int, ...] = (3,)

        def default_taps(self, source):
            return (*super().default_taps(source), *self.taps)

    class OldNetwork(Network):
        taps = (4,)

        def doubts(self, target):
            return [*super().doubts(target), "own"]

    assert OldDrafter().aux_layers == (1, 2)
    assert OldRecipe().default_aux_layers(None) == (3,)
    network = OldNetwork(None, None, None, {}, None)
    assert (network.aux_layers, network.hypotheses(None)) == ((4,), ["own"])
    method = Method("old", None, None, recipe=OldRecipe)
    assert method.method_config is method.recipe is OldRecipe


def test_members_that_a_plug_in_takes_from_a_mixin():
    from foredraft.methods.interface import Recipe

    class MakesStudent:
        def student(self, source, target, token_counts):
            return "own"

    class OldRecipe(MakesStudent, Recipe):
        pass

    assert OldRecipe().trainable(None, None, None) == "own"
    assert OldRecipe().default_aux_layers(None) == ()


def test_the_released_modules_keep_their_classes():
    from foredraft.methods.interface import Features, Growth, Guess, Heard

    from foredraft.methods import base

    assert (Features, Guess) == (HiddenStates, DraftNode)
    assert (Growth, Heard) == (base.RootExpansion, base.PendingStates)


def test_attributes_of_what_a_plug_in_is_handed(target_folder):
    import foredraft.methods.student  # noqa: F401

    aux_states = torch.ones(1, 2)
    assert HiddenStates(aux_states, torch.zeros(1, 1)).taps is aux_states

    node = DraftNode(slot=0, token=1, prob=0.5)
    node.chance /= 2
    assert node.chance == node.prob == 0.25

    source = TargetSource(target_folder, DeviceConfig(device="cpu"))
    assert source.load_ends == source.load_embedding_and_head


def test_a_batch_group_keeps_its_released_members():
    import foredraft.methods.student  # noqa: F401

    from foredraft.distributed.group import Group

    team = Group()
    assert team.group is team.process_group
    assert team.leads and team.share(3) == slice(0, 3)
    assert team.agree("it") == "it" and team.everyones("it") == ["it"]
    rows = torch.ones(3, 2)
    assert team.sum(rows) is team.gather_rows(rows, 3) is team.scatter_sum(rows) is rows
