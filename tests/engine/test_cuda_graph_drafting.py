"""The graph executor's lookup, calibration and penalties, against the eager executor's."""

import random

import pytest
import tiny
import torch

from foredraft import Engine
from foredraft.core.draft_node import DraftNode
from foredraft.core.sampling import Sampler
from foredraft.core.tree import Tree
from foredraft.engine.executor.cuda_graph import penalties, size_policy, step
from foredraft.engine.executor.cuda_graph.inputs import Draft, gather_inputs
from foredraft.engine.executor.cuda_graph.results import StepResult, pack_results
from foredraft.engine.penalties import Penalties
from foredraft.engine.request import Request
from foredraft.engine.spec.calibration import AcceptanceCalibrator
from foredraft.kernels import torch_trees
from foredraft.kernels.step_operands import Frontier, Level

PLACE = {"device": "cpu", "kernels": "torch"}
DEPTH = 3
WIDTH = 2
NUM_TOKENS = 4  # so few that the lookup and the drafter often agree


def new_request(tokens, **options):
    return Request(list(tokens), 1000, Sampler(), frozenset(), **options)


def drafter_children(path):
    """A made-up drafter's best tokens after a path, with their probabilities."""
    rng = random.Random(repr(path))
    first = rng.uniform(0.2, 0.98)
    probs = [first, rng.uniform(0, min(first, 1 - first))]
    return dict(zip(rng.sample(range(NUM_TOKENS), WIDTH), probs, strict=True))


def grow_in_fixed_shapes(calibrator, chain):
    """The candidates, each one's path of tokens, and the paths that the drafter expanded."""
    tables = torch.zeros(1, 2, 1).long().numpy()
    arrays = gather_inputs([new_request([9])], [Draft(1, chain, calibrator)], tables, DEPTH, 10)
    inputs = type(arrays)(*map(torch.from_numpy, arrays))
    candidates = step._chain_candidates(inputs, WIDTH + (DEPTH - 1) * WIDTH**2)

    def path_of(index):
        if not index:
            return ()
        return (*path_of(int(candidates.parents[0, index])), int(candidates.tokens[0, index]))

    root = torch.zeros(1, 1).long()
    frontier = Frontier(root, root, root, torch.zeros(1, 1, 0).bool())
    calibration = inputs.max_depths, inputs.repeat_probs, inputs.ratios, inputs.bin_edges
    first = 1 + DEPTH
    expanded = []
    for depth in range(DEPTH):
        paths = [path_of(index) for index in frontier.nodes[0].tolist()]
        expanded += paths
        children = [drafter_children(path) for path in paths]
        tokens = torch.tensor([[list(each) for each in children]])
        probs = torch.tensor([[list(each.values()) for each in children]])
        level = Level(depth, first, tokens, probs, *calibration)
        frontier = torch_trees.grow(candidates, frontier, level)
        first += tokens.numel()
    used = candidates.path_probs[0].nonzero().flatten().tolist()
    return candidates, {index: path_of(index) for index in used}, expanded


def grow_on_the_host(calibrator, chain, expanded):
    """The same tree as `CandidatePool` builds it: its root, and each path's probability."""
    chain_tokens = tuple(node.token for node in chain)
    path_probs = {}

    def visit(node, path, path_prob):
        path_probs[path] = path_prob
        depth = len(path)
        on_chain = depth < len(chain) and path == chain_tokens[:depth]
        probs = drafter_children(path) if path in expanded else {}
        if on_chain:
            probs.setdefault(chain_tokens[depth], 0.0 if probs else None)
        for token, prob in probs.items():
            child = node.children[token] = DraftNode(0, token)
            match_length = chain[depth].match_length if on_chain else 0
            calibrator.estimate(
                child, prob, match_length, on_chain and token == chain_tokens[depth]
            )
            visit(child, (*path, token), path_prob * child.prob)

    root = DraftNode(0, 9)
    visit(root, (), 1.0)
    return root, path_probs


def test_the_lookups_chain_merges_and_calibrates_as_on_the_host():
    rng = random.Random(0)
    calibrator, reference = AcceptanceCalibrator(), AcceptanceCalibrator()
    for _ in range(150):
        chain = [DraftNode(0, rng.randrange(NUM_TOKENS)) for _ in range(rng.randint(0, DEPTH))]
        match_length = rng.choice([1, 3, 9, 25])
        for depth, node in enumerate(chain):
            calibrator.estimate(node, None, match_length + depth, from_lookup=True)
        candidates, paths, expanded = grow_in_fixed_shapes(calibrator, chain)
        root, expected = grow_on_the_host(reference, chain, expanded)
        found = {path: float(candidates.path_probs[0, index]) for index, path in paths.items()}
        assert len(found) == len(paths), "two nodes have one path"
        assert found == pytest.approx(expected, rel=1e-4)
        for depth in range(1, DEPTH):
            parents = [path for path in expanded if len(path) == depth - 1]
            level = [path for path in expected if len(path) == depth and path[:-1] in parents]
            best = sorted(level, key=expected.get)[-WIDTH:]
            chosen = [path for path in expanded if len(path) == depth]
            assert sorted(map(expected.get, chosen)) == pytest.approx([*map(expected.get, best)])

        emitted = [*rng.choice(list(expected)), rng.randrange(NUM_TOKENS)]
        counts = torch.tensor([[len(emitted) - 1, DEPTH, 1]])
        padded = torch.tensor([emitted + [0] * (DEPTH + 1 - len(emitted))])
        (row,) = pack_results(counts, padded, candidates).numpy()
        StepResult(row, DEPTH).calibrate(calibrator, chain)
        reference.update(root, emitted)
    assert calibrator.ratios() == pytest.approx(reference.ratios(), rel=1e-4)
    assert calibrator.ratios().min() < 0.7


def test_the_default_tree_learns_that_a_drafter_is_overconfident(
    target, target_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(size_policy.GraphSizePolicy, "choose", lambda *_: size_policy.SIZES[3])
    trainable = tiny.make_trainable(target)
    trainable.model.lm_head.weight.data.mul_(30)
    folder = tiny.save_trainable(trainable, target, tmp_path)
    engine = Engine.load(target_folder, folder, graphs="on", **PLACE)
    engine.generate("hi", max_new_tokens=40, suffix=False)
    assert engine._runner._proposers._calibrators[True].ratios()[0, -1] < 0.5


def test_the_confidence_head_shapes_the_graphs_tree(target, target_folder, tmp_path):
    trainable = tiny.make_trainable(target, method="dflash", markov_rank=4, confidence_head=True)
    folder = tiny.save_trainable(trainable, target, tmp_path)
    trees = {}
    for graphs in ("off", "on"):
        engine = Engine.load(target_folder, folder, graphs=graphs, **PLACE)
        seen = trees[graphs] = []
        model = engine._runner.target

        def run(attend, ids, aux_layers, seen=seen, run=model.run):
            seen.append(sorted(ids.tolist()))
            return run(attend, ids, aux_layers)

        model.run = run
        engine.generate("hi", max_new_tokens=20, depth=3, width=3, nodes=6, suffix=False)
    assert trees["on"][:12] == trees["off"][:12]


def test_each_node_is_penalized_for_its_own_path():
    rng = random.Random(0)
    torch.manual_seed(0)
    vocabulary = 400
    requests = [
        new_request(range(300), penalties=Penalties(1.3, 0.5, 0.25, {2: -3.0, 399: 1.5})),
        new_request([1, 2]),
        new_request([0, 405, 3], penalties=Penalties(presence=-1.0, frequency=0.5)),
    ]
    trees = []
    for request in requests:
        request.tokens += [1, 1, 350, 2]
        tokens = [2, *rng.choices([0, 1, 2, 350, 351, 399], k=11)]
        trees.append(Tree(tokens, [0] + [rng.randrange(n // 2, n) for n in range(1, 12)]))
    logits = torch.randn(len(requests), 12, vocabulary)
    tokens = torch.tensor([tree.tokens for tree in trees])
    ancestors = step._ancestors(torch.tensor([tree.parents for tree in trees]), 12)
    arrays = map(torch.from_numpy, penalties.penalty_arrays(requests, len(requests), vocabulary))
    found = penalties.penalize(logits.clone(), tokens, ancestors, *arrays)
    for row, request in enumerate(requests):
        for node in range(12):
            text = request.tokens + tokens[row][ancestors[row, node]][1:].tolist()
            own = request.penalties or Penalties()
            expected = own.apply(logits[row, node], text, request.prompt_length)
            assert torch.equal(found[row, node], expected)


def test_penalties_run_in_the_graph(each_device, plain, target_folder, drafter_folder):
    place = PLACE | {"device": each_device}
    engine = Engine.load(target_folder, drafter_folder, graphs="on", **place)
    options = {"max_new_tokens": 30, "repetition_penalty": 1.1, "frequency_penalty": 0.2}
    found = engine.generate_batch(tiny.PROMPTS, depth=3, width=2, batch_size=5, **options)
    expected = plain.generate_batch(tiny.PROMPTS, **options)
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    assert len(engine._runner._graphs) > 0
