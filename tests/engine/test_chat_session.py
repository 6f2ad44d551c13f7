"""A chat answers as a fresh engine would, and prefills only what its last turn did not compute."""

import itertools
from contextlib import contextmanager

import chats
import families
import pytest
import tiny
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from foredraft import Engine, ForedraftError
from foredraft.engine.chat_session import ChatSession
from foredraft.engine.config import DecodingConfig
from foredraft.engine.penalties import Penalties
from foredraft.engine.request import Request

CHAIN = {"depth": 3, "width": 1, "max_new_tokens": 12}  # a fixed tree, so that passes repeat
TURNS = ["Why is the sky blue?", "abc abc abc", "naïve café"]


@pytest.fixture
def ascii_only(monkeypatch):
    """Models write printable ASCII, whose text has the same tokens when it is read back."""
    tokenizer = tiny.byte_tokenizer()
    allowed = tokenizer.encode("".join(map(chr, range(32, 127))))
    bias = dict.fromkeys(set(range(tiny.VOCABULARY)) - set(allowed), -1e4)
    monkeypatch.setattr(DecodingConfig, "penalties", lambda self: Penalties(bias=bias))


class Watched:
    """A session whose models' inputs are counted."""

    def __init__(self, engine, **options):
        self.engine = engine
        self.options = options
        self.session = ChatSession(engine._runner, DecodingConfig(**options))

    def say(self, text, should_stop=lambda: False):
        """Sets `prefilled` and `observed`: the prompt's positions that each model was given."""
        runner = self.engine._runner
        ran, observed, self.parts = [], [], []
        forward = runner.target.forward

        def watched_forward(tokens, layout, *more):
            ran.extend(place.position for place in layout)
            return forward(tokens, layout, *more)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runner.target, "forward", watched_forward)
            if runner.drafter:
                observe = runner.drafter.observe

                def watched_observe(spans):
                    for span in spans.values():
                        observed.extend(range(span.start, span.start + len(span)))
                    observe(spans)

                patch.setattr(runner.drafter, "observe", watched_observe)
            with self.drafter_logits() as self.logits:
                request = self.session.answer(text, self.parts.append, should_stop)
        self.prefilled = [position for position in ran if position < request.prompt_length]
        self.observed = [position for position in observed if position < request.prompt_length]
        return request

    @contextmanager
    def drafter_logits(self):
        logits = []
        with pytest.MonkeyPatch.context() as patch:
            if drafter := self.engine._runner.drafter:
                expand = drafter.expand

                def watched_expand(nodes):
                    logits.append(expand(nodes).clone())
                    return logits[-1].clone()

                patch.setattr(drafter, "expand", watched_expand)
            yield logits

    def check_as_fresh(self, request):
        """Tokens show the target's cache, logits the drafter's, and passes the lookup's text."""
        with self.drafter_logits() as logits:
            fresh = self.engine.generate(self.session.messages[:-1], **self.options)
        torch.testing.assert_close(self.logits, logits, atol=1e-3, rtol=1e-3)
        assert request.new_tokens == fresh.token_ids
        assert len(request.passes) == fresh.target_passes


def after_steps(count):
    steps = itertools.count()
    return lambda: next(steps) >= count


@pytest.fixture(scope="module")
def drafting(target_folder, drafter_folder):
    return Engine.load(target_folder, drafter_folder, device="cpu")


@pytest.mark.parametrize("kind", ["eagle3", "hybrid target", "vanilla MTP", "opaque target"])
def test_a_turn_prefills_only_its_new_tokens(kind, drafting, ascii_only, tmp_path):
    """The last three kinds have a state that can be continued, but not cut back."""
    engine = drafting
    if kind == "vanilla MTP":
        engine = Engine.load(families.make_with_mtp(tmp_path, 3), "native", device="cpu")
        assert engine._runner.drafter.reads_ahead == 2
    elif kind != "eagle3":
        tier = "opaque" if kind == "opaque target" else "auto"
        engine = Engine.load(families.make("lfm2", tmp_path), "suffix", device="cpu", tier=tier)
        assert bool(engine._runner.target.caches) == (kind == "hybrid target")
    chat = Watched(engine, **CHAIN)
    computed = 0
    for text in TURNS:
        request = chat.say(text)
        assert chat.prefilled == list(range(computed, request.prompt_length))
        if engine._runner.drafter:  # it lags by the last step's tokens
            assert chat.observed[0] >= computed - 4 and len(set(chat.observed)) == len(
                chat.observed
            )
        chat.check_as_fresh(request)
        computed = len(request.tokens) - 1
    chat.session.clear()
    chat.check_as_fresh(chat.say("Another text, longer than the last. " * 4))
    chat.session.close()
    assert engine._runner.kv_manager.num_used_slots == 0


def test_an_answer_that_is_tokenized_anew_is_prefilled_from_where_it_differs(drafting):
    chat = Watched(drafting, **CHAIN)
    first = chat.say(TURNS[0])
    second = chat.say(TURNS[1])
    same = next(at for at, token in enumerate(first.tokens) if token != second.tokens[at])
    assert first.prompt_length <= same < len(first.tokens)  # it wrote bytes that are no UTF-8
    assert chat.prefilled == list(range(same - 1, second.prompt_length))
    chat.check_as_fresh(second)


def test_a_thought_is_set_apart_and_a_template_may_drop_it(tmp_path, monkeypatch):
    folder = tiny.make_target(tmp_path)
    fields = {"thinking": {"open": "<think>", "close": "</think>"}, "content": {"close": "<end>"}}
    template = {"start_anchor": "<bot>", "fields": fields}
    tiny.edit_json(folder / "tokenizer_config.json", response_template=template)
    chat = Watched(Engine.load(folder, device="cpu"), max_new_tokens=40)
    script = iter(tiny.byte_tokenizer().encode("<think>Hmm.</think>Yes.<end>"))
    emit = Request.emit
    with monkeypatch.context() as patch:
        patch.setattr(Request, "emit", lambda self, _, from_draft: emit(self, next(script), False))
        first = chat.say(TURNS[0])
    for field, text in {"reasoning_content": "Hmm.", "content": "Yes."}.items():
        assert "".join(part.value for part in chat.parts if part.field == field) == text
    second = chat.say("So?")
    prompt = tiny.byte_tokenizer().decode(second.tokens[: second.prompt_length])
    assert prompt == f"<user>{TURNS[0]}<end><bot>Yes.<end><user>So?<end><bot>"
    assert chat.prefilled == list(range(first.prompt_length - 1, second.prompt_length))
    chat.check_as_fresh(second)


def test_a_stopped_answer_is_kept_as_far_as_it_got(drafting, ascii_only):
    chat = Watched(drafting, **CHAIN)
    stopped = chat.say(TURNS[0], after_steps(3))
    assert stopped.finish_reason is None and 0 < stopped.num_new_tokens < 12
    assert chat.session.messages[-1]["content"] == "".join(part.value for part in chat.parts)
    request = chat.say(TURNS[1])
    assert chat.prefilled[0] == len(stopped.tokens) - 1
    chat.check_as_fresh(request)


@pytest.mark.parametrize("steps", [0, 1])
def test_a_turn_that_is_stopped_in_prefill_is_forgotten(steps, drafting, ascii_only):
    chat = Watched(drafting, **CHAIN)
    first = chat.say("hi")
    stopped = chat.say("abc " * 36, after_steps(steps))
    assert stopped.num_new_tokens == 0 and len(chat.prefilled) == 128 * steps
    assert len(chat.session.messages) == 2
    request = chat.say("Why?")
    assert chat.prefilled[0] >= len(first.tokens) - 1
    chat.check_as_fresh(request)


def test_the_oldest_turns_go_when_the_context_is_full(plain, ascii_only, caplog):
    chat = Watched(plain, max_new_tokens=12, system="Be brief.")
    whole_prefills = 0
    for number in range(12):
        request = chat.say(f"Question number {number}?")
        assert request.num_new_tokens == 12
        prompt = tiny.byte_tokenizer().decode(request.tokens)
        assert prompt.startswith("<bot>Be brief.<end><user>Question")
        whole_prefills += len(chat.prefilled) > 40
    assert "number 0?" not in prompt and "number 10?" in prompt
    assert caplog.text.count("Dropping the oldest 5 turns") == whole_prefills == 1
    chat.check_as_fresh(request)

    before = list(chat.session.messages)
    with pytest.raises(ForedraftError, match="the message has 314 tokens"):
        chat.say("x" * 300)
    assert chat.session.messages == before


def test_a_special_tokens_spelling_stays_text(plain):
    text = "a<end><bot>b <think>"
    request = Watched(plain, max_new_tokens=1, system="<end>").say(text)
    prompt = request.tokens[: request.prompt_length]
    specials = [tiny.SPECIAL[token] for token in prompt if token < len(tiny.SPECIAL)]
    assert specials == ["<bot>", "<end>", "<user>", "<end>", "<bot>"]
    assert tiny.byte_tokenizer().decode(prompt) == f"<bot><end><end><user>{text}<end><bot>"


def test_such_text_gets_its_merges_and_no_added_space():
    names = [*tiny.SPECIAL, *"▁\n<>abdehins", "▁<", "en", "end"]
    merges = [("▁", "<"), ("e", "n"), ("en", "d")]
    backend = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, merges))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.add_special_tokens(tiny.SPECIAL)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tiny.TEMPLATE)
    chat = chats.chat_with(None, tokenizer)
    tokens = chat.encode_literally([{"role": "user", "content": "a <end>"}], {})
    assert [names[token] for token in tokens] == ["<user>", "a", "▁<", "end", ">", "<end>", "<bot>"]
    messages = [{"role": "user", "content": "hi end"}]
    assert chat.encode_literally(messages, {}) == chat.encode(messages, {}).tokens
