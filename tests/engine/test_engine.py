"""The public API with real drafters: the output never depends on how it was drafted."""

import itertools
from collections import Counter

import pytest
import tiny
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from foredraft import Engine, ForedraftError

SHAPES = [
    {},
    {"suffix": False},
    {"depth": 3, "width": 1, "suffix": False},
    {"depth": 4, "width": 3, "nodes": 40},
    {"nodes": 5},
    {"tree": [[0], [1], [0, 0], [0, 1], [0, 0, 0]]},
]
SAMPLING = [{}, {"temperature": 0.5, "top_k": 20, "top_p": 0.9, "seed": 3}]


@pytest.fixture(scope="module", params=["auto", "torch"])
def engine(request, target_folder, drafter_folder):
    return Engine.load(target_folder, drafter_folder, device="cpu", kernels=request.param)


def tokens(completions):
    return [completion.token_ids for completion in completions]


def passes(completions):
    return sum(completion.target_passes for completion in completions)


@pytest.mark.parametrize("thinking", [False, True])
def test_plain_decoding_equals_transformers(plain, target_folder, thinking):
    tokenizer = tiny.byte_tokenizer()
    for prompt in tiny.PROMPTS:
        ids = tokenizer.encode(f"<user>{prompt}<end><bot>" + "<think>" * thinking)
        options = {"max_new_tokens": 40, "chat_template_kwargs": {"enable_thinking": thinking}}
        result = plain.generate(prompt, **options)
        assert result.token_ids == tiny.greedy(target_folder, ids, 40)
        assert result.text == tokenizer.decode(result.token_ids, skip_special_tokens=True)
        assert result.target_passes == len(result.token_ids) - 1
        assert result == plain.generate([{"role": "user", "content": prompt}], **options)


def test_a_target_without_a_template_gets_raw_text(tmp_path):
    folder = tiny.make_target(tmp_path, template=None)
    expected = tiny.greedy(folder, tiny.byte_tokenizer().encode("once"), 9)
    assert Engine.load(folder).generate("once", max_new_tokens=9).token_ids == expected


@pytest.mark.parametrize("sampling", SAMPLING)
@pytest.mark.parametrize("shape", SHAPES)
def test_any_tree_and_batch_gives_plain_output(plain, engine, shape, sampling):
    expected = plain.generate_batch(tiny.PROMPTS, max_new_tokens=40, **sampling)
    solo, batched = (
        engine.generate_batch(tiny.PROMPTS, max_new_tokens=40, batch_size=size, **shape, **sampling)
        for size in (1, 3)
    )
    assert tokens(solo) == tokens(batched) == tokens(expected)
    if shape.keys() - {"suffix"}:  # the default tree follows the clock, and so its passes vary
        assert solo == batched
        assert passes(solo) < passes(expected)


def test_the_suffix_automaton_alone_and_merged(tmp_path):
    # A tied head makes a random model repeat itself.
    folder = tiny.make_target(
        tmp_path / "t",
        tie_word_embeddings=True,
        num_hidden_layers=1,
        head_dim=2,
        intermediate_size=2,
    )
    target = tiny.load_target(folder)
    useless = tiny.save_trainable(
        tiny.make_trainable(target, draft_vocab_size=2), target, tmp_path / "d"
    )
    expected = Engine.load(folder).generate_batch(tiny.PROMPTS)
    for drafter, shape in itertools.product(["suffix", useless], [{"depth": 4}, {"nodes": 6}]):
        results = Engine.load(folder, drafter).generate_batch(tiny.PROMPTS, **shape)
        assert tokens(results) == tokens(expected)
        assert passes(results) < 0.6 * passes(expected)
    static, engine = {"tree": [[0], [0, 0]]}, Engine.load(folder, useless)
    assert passes(engine.generate_batch(tiny.PROMPTS, **static)) < 0.6 * passes(expected)
    assert passes(engine.generate_batch(tiny.PROMPTS, suffix=False, **static)) > 0.9 * passes(
        expected
    )


def test_sampled_text_has_exactly_the_targets_distribution(tmp_path):
    """Every three-token answer over a vocabulary of five, against its enumerated probability."""
    folder = tiny.make_target(tmp_path / "t", vocab_size=5, num_hidden_layers=1, eos_token_id=None)
    tiny.remove_end_tokens(folder)
    target, model, prompt, runs = tiny.load_target(folder), tiny.reference(folder), [1, 2], 6000
    trainable = tiny.make_trainable(target, draft_vocab_size=4)
    engine = Engine.load(folder, tiny.save_trainable(trainable, target, tmp_path / "d"))

    answers = list(itertools.product(range(5), repeat=3))
    scores = model(torch.tensor([prompt + list(answer) for answer in answers])).logits[:, 1:-1]
    scores = scores.flatten(0, 1).detach()
    for warp in (TemperatureLogitsWarper(2.0), TopKLogitsWarper(4), TopPLogitsWarper(0.85)):
        scores = warp(None, scores)
    probs = scores.softmax(-1).gather(1, torch.tensor(answers).view(-1, 1)).view(-1, 3).prod(1)

    options = {"temperature": 2.0, "top_k": 4, "top_p": 0.85, "max_new_tokens": 3, "width": 2}
    results = engine.generate_batch([prompt] * runs, batch_size=200, **options)
    assert runs < passes(results) < 2 * runs  # some draft tokens were accepted, and some not
    counts = Counter(tuple(each) for each in tokens(results))
    seen, possible = torch.tensor([counts[answer] for answer in answers]), probs > 0
    assert seen[~possible].sum() == 0 and 15 < possible.sum() < 125
    chi_square = ((seen - runs * probs).square() / (runs * probs))[possible].sum()
    assert torch.special.gammaincc((possible.sum() - 1) / 2, chi_square / 2) > 0.001


def test_a_drafter_that_knows_the_distribution_drafts_the_very_sample(plain, target_folder):
    """It ranks under the target's noise, so sampling costs it nothing."""
    model, prompt = tiny.reference(target_folder), [10, 20, 30]

    class Oracle(tiny.Scripted):
        def expand(self, nodes):
            (node,) = nodes
            node.state = [*node.given, node.token] if node.depth else prompt[:1] + self.heard
            return model(torch.tensor([node.state])).logits[:, -1].contiguous()

    options = {"temperature": 1.0, "max_new_tokens": 21, "seed": 1}
    engine = tiny.engine_with(target_folder, Oracle([]))
    result = engine.generate(prompt, depth=4, width=1, suffix=False, **options)
    assert (result.token_ids, result.target_passes) == (
        plain.generate(prompt, **options).token_ids,
        4,
    )


def test_each_seed_and_each_prompt_samples_differently(plain):
    runs = [plain.generate_batch(["hi"] * 2, temperature=1, seed=seed) for seed in (0, 1)]
    assert len({tuple(each) for run in runs for each in tokens(run)}) == 4


def test_streams_can_interleave_and_be_abandoned(engine):
    options = {"max_new_tokens": 40, "nodes": 5}
    abandoned = engine.stream("left alone", **options)
    next(abandoned)
    streams = [engine.stream(prompt, **options) for prompt in tiny.PROMPTS[:2]]
    pieces = list(itertools.zip_longest(*streams, fillvalue=""))
    abandoned.close()
    assert len(pieces) > 3
    for prompt, text in zip(tiny.PROMPTS, zip(*pieces, strict=True), strict=False):
        assert "".join(text) == engine.generate(prompt, **options).text


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ("x" * 300, {}, "context of 256"),
        ([1, 999], {}, "not among the 260"),
        (["a", "b"], {}, "generate_batch"),
        (None, {}, "must be a string"),
        ("\udcff", {}, "UTF-8"),
        ("hi", {"temperature": float("nan")}, "`temperature`"),
        ("hi", {"max_tokens": 3}, "no option `max_tokens`"),
        ("hi", {"depth": 3}, "no drafter"),
        ("hi", {"tree": [[0, 1]]}, r"add \[0\]"),
        ("hi", {"tree": [[0]], "nodes": 3}, "drop `depth`"),
    ],
)
def test_bad_requests_are_refused(plain, prompt, options, message):
    with pytest.raises(ForedraftError, match=message):
        plain.generate(prompt, **options)
