"""What the engine's graph step asks of the device."""

from contextlib import closing
from unittest import mock

import pytest
import tiny
from simulated_cuda.graphs import Graph
from simulated_cuda.syncs import TO_DEVICE, TO_HOST, watch_syncs

from foredraft import Engine
from foredraft.data.readers.prompts import as_examples
from foredraft.engine.config import DecodingConfig

pytestmark = pytest.mark.gpu

PROMPTS = tiny.PROMPTS[:3]
NEW_TOKENS = 6
TREE = {"depth": 2, "width": 2, "nodes": 4}
FILTERED = {"temperature": 0.7, "top_k": 9, "top_p": 0.9}
# name: (the drafter's method, the tree's options, the sampler's options)
STEPS = {
    "plain": (None, {}, {}),
    "plain-sampled": (None, {}, FILTERED),
    "eagle3": ("eagle3", TREE, {}),
    "eagle3-sampled": ("eagle3", TREE, FILTERED),
    "eagle3-default-tree": ("eagle3", {}, {}),
    "plain-min-p": (None, {}, FILTERED | {"min_p": 0.2}),
    "dflash": ("dflash", TREE, {}),
    "medusa": ("medusa", TREE, {}),
    "mtp": ("mtp", TREE, {}),
}


def watched_step(core):
    """Runs a step. Returns its syncs, and how many graphs it replayed."""
    counting = mock.patch.object(Graph, "replay", autospec=True, side_effect=Graph.replay)
    with watch_syncs() as syncs, counting as replay:
        core.step()
    return syncs, replay.call_count


@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_one_replay_and_one_transfer_to_the_host(
    name, plain, target, target_folder, tmp_path
):
    method, tree, sampling = STEPS[name]
    drafter = None
    if method:
        drafter = tiny.save_trainable(tiny.make_trainable(target, method=method), target, tmp_path)
    runner = Engine.load(target_folder, drafter, device="cuda")._runner
    options = {"max_new_tokens": NEW_TOKENS, "batch_size": len(PROMPTS), **sampling}
    decoding = DecodingConfig(**options, **tree)
    requests = runner.setup.requests(as_examples(PROMPTS), decoding)

    with closing(runner.new_core(decoding)) as core:
        for request in requests:
            core.add_request(request)
        while not all(request.num_new_tokens for request in requests):  # prefill is eager
            core.step()
        steps_ahead = 0
        while not all(request.finish_reason for request in requests):
            num_graphs = len(runner._graphs)
            syncs, num_replays = watched_step(core)
            steps_ahead += num_replays - 1
            assert steps_ahead == (0 if all(each.finish_reason for each in requests) else 1)
            if len(runner._graphs) == num_graphs:  # a new graph sends its buffers
                assert [sync.kind for sync in syncs].count(TO_DEVICE) == num_replays, syncs
            assert [sync.kind for sync in syncs if sync.kind != TO_DEVICE] == [TO_HOST], syncs

    expected = plain.generate_batch(PROMPTS, **options)
    assert [request.new_tokens for request in requests] == [each.token_ids for each in expected]
    assert all(request.passes for request in requests)
    drafted = any(each.draft_tokens for request in requests for each in request.passes)
    assert drafted == bool(method)
