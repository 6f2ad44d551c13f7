"""The options that clients of other servers send, each against transformers or a plain answer."""

import pytest
import tiny
import torch
from transformers import MinPLogitsWarper

from foredraft import Engine, ForedraftError
from foredraft.core.sampling import Sampler

PROMPT = list(range(20, 30))
CHAIN = {"depth": 3, "width": 1}


@pytest.fixture(scope="module", params=["eager", "graphs"])
def engine(request, target_folder, drafter_folder):
    place = {"kernels": "torch", "graphs": "on"} if request.param == "graphs" else {}
    return Engine.load(target_folder, drafter_folder, device="cpu", **place)


def test_min_p_keeps_what_transformers_keeps():
    logits = torch.randn(50, generator=torch.Generator().manual_seed(0))
    kept = MinPLogitsWarper(0.25)(None, logits[None] / 1.7)[0].isfinite()
    assert 2 < kept.sum() < 20
    for position in range(100):
        expected = Sampler(1.7).sample(logits.masked_fill(~kept, -torch.inf), position)
        assert Sampler(1.7, min_p=0.25).sample(logits, position) == expected


def test_min_p_is_the_same_with_drafts(engine, plain):
    options = {"temperature": 2, "max_new_tokens": 20}
    found = engine.generate(PROMPT, min_p=0.4, **options, **CHAIN).token_ids
    assert found == plain.generate(PROMPT, min_p=0.4, **options).token_ids
    assert found != plain.generate(PROMPT, **options).token_ids


def test_ends_that_are_ignored_delayed_or_added(engine, plain):
    def answer(**options):
        return engine.generate(PROMPT, max_new_tokens=12, **CHAIN, **options)

    own = plain.generate(PROMPT, max_new_tokens=12, logit_bias={0: -100})
    eager_to_end = {"logit_bias": {0: 100}}
    assert answer(**eager_to_end).token_ids == [0]
    assert answer(ignore_eos=True, **eager_to_end).token_ids == [0] * 12
    assert answer(min_tokens=7, **eager_to_end).token_ids == [*own.token_ids[:7], 0]
    stopped = answer(stop_token_ids=[own.token_ids[3]], ignore_eos=True)
    assert (stopped.token_ids, stopped.finish_reason) == (own.token_ids[:4], "stop")

    a = tiny.byte_tokenizer().encode("a")[0]
    assert answer(logit_bias={a: 100}, stop="a", min_tokens=4).text == "aaa"
    with pytest.raises(ForedraftError, match="`min_tokens` is over the limit of 12"):
        answer(min_tokens=13)


def test_the_prompts_log_probabilities_across_chunks_and_shared_prefixes(tmp_path):
    folder = tiny.make_target(tmp_path, max_position_embeddings=1024)
    prompt = torch.randint(4, 260, (600,), generator=torch.Generator().manual_seed(0))
    options = {"max_new_tokens": 2, "logprobs": 2, "prompt_logprobs": True}
    found = Engine.load(folder, device="cpu").generate_batch([prompt, prompt], **options)
    tokens = torch.cat([prompt, torch.tensor(found[0].token_ids)])
    theirs = tiny.reference(folder)(tokens[None]).logits[0, :-1].log_softmax(-1)
    for each in found:
        entries = each.prompt_logprobs + each.logprobs
        chosen = theirs.gather(1, tokens[1:, None])[:, 0].tolist()
        assert [entry.chosen for entry in entries] == pytest.approx(chosen, abs=1e-3)
        assert [entry.top[0][0] for entry in entries] == theirs.argmax(1).tolist()


def test_a_final_message_is_continued(plain):
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Well"}]
    ids = tiny.byte_tokenizer().encode("<user>hi<end><bot>Well")
    found = plain.generate(messages, continue_final_message=True, max_new_tokens=9)
    assert found.token_ids == plain.generate(ids, max_new_tokens=9).token_ids


@pytest.mark.parametrize("place", [{}, {"kernels": "torch", "graphs": "on"}])
def test_a_prediction_drafts_with_no_drafter_and_is_counted(place, target_folder):
    engine = Engine.load(target_folder, device="cpu", **place)
    letters = dict.fromkeys(tiny.byte_tokenizer().encode("abcdefghijklmnopqrstuvwxyz"), 100)
    options = {"logit_bias": letters, "temperature": 3, "max_new_tokens": 120}
    own = engine.generate(PROMPT, **options)
    assert own.target_passes == 119 and own.accepted_prediction_tokens is None
    one_in_ten_wrong = "".join("#" if at % 10 == 5 else each for at, each in enumerate(own.text))
    found = engine.generate(PROMPT, prediction=one_in_ten_wrong, **options)
    assert found.token_ids == own.token_ids
    assert (found.accepted_prediction_tokens, found.rejected_prediction_tokens) == (108, 12)
    # After a wrong token the next is still the prediction's, so each costs just one pass.
    chain = engine.generate(PROMPT, prediction=one_in_ten_wrong, depth=16, width=1, **options)
    assert chain.target_passes == 13
