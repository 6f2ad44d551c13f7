"""The training text is decoding's prompt, and then what the model would write."""

import pytest
import tiny
from chats import chat_with, scored

from foredraft.data.chat.masks import Masker
from foredraft.data.chat.messages import read_messages


def template(answer, asking="", before=""):
    return (
        before + "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}" + answer
        + "{% else %}{{ m.content }}{% endif %}<end>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>" + asking + "{% endif %}"
    )  # fmt: skip


# Each has a real family's habit, and what follows its prompt with thinking on: given a thought,
# and given none.
THINKERS = {
    "spells a thought only beside a call": (
        template(
            "{% if m.tool_calls %}<ponder>on\n{{ m.reasoning }}\n<over>{% endif %}{{ m.content }}",
            "{% if not enable_thinking %}<ponder>on\n<over>{% endif %}",
        ),
        "<ponder>on\nhmm\n<over>yes<end>",
        "yes<end>",
    ),
    "names the tags only to turn thinking off": (
        template("{{ m.content }}", "{% if not enable_thinking %}<think>\n\n</think>\n{% endif %}"),
        "<think>\nhmm\n</think>\n\nyes<end>",
        "yes<end>",
    ),
    "has tags of its own, only to turn thinking off": (
        template("{{ m.content }}", "{% if not enable_thinking %}<muse><done>{% endif %}"),
        "<muse>hmm<done>yes<end>",
        "yes<end>",
    ),
    "opens the thought, and cuts it from the history": (
        template(
            "{{ m.content.split('</think>')[-1] }}",
            "<think>\n{% if not enable_thinking %}</think>{% endif %}",
        ),
        "hmm\n</think>\n\nyes<end>",
        "\n</think>\n\nyes<end>",
    ),
    "empties the thought of a finished turn": (
        template(
            "<think>{{ m.reasoning_content if m.tool_calls }}</think>{{ m.content }}",
            "{% if not enable_thinking %}<think></think>{% endif %}",
        ),
        "<think>hmm</think>yes<end>",
        "<think></think>yes<end>",
    ),
}
ASKED = [{"role": "user", "content": "q"}]
ANSWERS = {
    "field": {"content": "yes", "reasoning_content": "hmm"},
    "inline": {"content": "<think>\nhmm\n</think>\n\nyes"},
    "none": {"content": "yes"},
}


def trained(chat, messages, options=None, tools=None):
    """The scored texts. The text must start with the tokens that decoding starts from."""
    options, messages = options or {}, read_messages(messages)
    found = Masker(chat, options).conversation(messages, tools)
    prompt = chat.encode(messages[:-1], chat.options_for_record(options, {}, tools)).tokens
    assert found.tokens[: len(prompt)] == prompt
    return scored(chat, found)


@pytest.mark.parametrize("spelling", ANSWERS)
@pytest.mark.parametrize("name", THINKERS)
def test_the_thought_is_trained_on_when_the_model_thinks(name, spelling, caplog):
    source, with_thought, without = THINKERS[name]
    messages = [*ASKED, {"role": "assistant", **ANSWERS[spelling]}]
    expected = without if spelling == "none" else with_thought
    assert trained(chat_with(source), messages, {"enable_thinking": True}) == [expected]
    assert not caplog.records
    assert trained(chat_with(source), messages, {"enable_thinking": False}) == ["yes<end>"]
    assert ("reasoning is not trained on" in caplog.text) == (spelling != "none")


@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        (
            "spells a thought only beside a call",
            {"content": "<ponder>on\nhmm\n<over>yes"},
            "<ponder>on\nhmm\n<over>yes<end>",
        ),
        (
            "empties the thought of a finished turn",
            {"content": [{"type": "thinking", "thinking": [{"text": "hmm"}]}, {"text": "yes"}]},
            "<think>hmm</think>yes<end>",
        ),
    ],
)
def test_other_spellings_of_a_thought(name, answer, expected):
    messages = [*ASKED, {"role": "assistant", **answer}]
    assert trained(chat_with(THINKERS[name][0]), messages, {"enable_thinking": True}) == [expected]


def test_a_template_that_keeps_only_the_space_after_a_thought():
    source = template("<think></think>{{ m.content.split('</think>')[-1] }}", "<think>")
    messages = [*ASKED, {"role": "assistant", **ANSWERS["inline"]}]
    assert trained(chat_with(source), messages) == ["hmm</think>yes<end>"]


def test_a_model_that_never_thinks_warns_once(caplog):
    chat = chat_with(tiny.TEMPLATE)
    masker = Masker(chat, {})
    messages = read_messages([*ASKED, {"role": "assistant", **ANSWERS["field"]}])
    for _ in range(2):
        assert scored(chat, masker.conversation(messages)) == ["yes<end>"]
    assert len(caplog.records) == 1


def test_thinking_that_the_system_turn_switches_off_is_not_trained_on():
    source = template("{{ m.content }}{# </think> #}", before="{{ 'Think.' if enable_thinking }}")
    messages = [*ASKED, {"role": "assistant", **ANSWERS["field"]}]
    assert trained(chat_with(source), messages) == ["yes<end>"]
    assert "hmm" in trained(chat_with(source), messages, {"enable_thinking": True})[0]


def exchanges(*answers, system=()):
    turns = [turn for answer in answers for turn in (*ASKED, {"role": "assistant", **answer})]
    return [*({"role": "system", "content": text} for text in system), *turns]


TWO = ({"content": "one"}, {"content": "two"})


def test_the_prompt_is_decodings_where_the_history_differs():
    source = (
        "{% for m in messages[1:] %}{{ messages[0].content if loop.last and m.role == 'user' }}"
        "<|{{ m.role }}|>{{ m.content }}<end>{% endfor %}{{ '<|now|>' if add_generation_prompt }}"
    )
    assert trained(chat_with(source), exchanges(TWO[1], system=["s"])) == ["two<end>"]


def test_a_token_never_spans_the_end_of_the_prompt():
    tokenizer = tiny.byte_tokenizer(template("{{ m.content }}").replace("|>", "|>\n"))
    tokenizer.add_tokens(["\nt"])
    assert trained(chat_with(None, tokenizer), exchanges(TWO[1])) == ["two<end>"]


def test_a_model_that_ends_by_opening_the_next_turn():
    source = (
        "{% for m in messages %}{{ '<end>' if m.role == 'user' else '<bot>' }}{{ m.content }}"
        "{% endfor %}{{ '<bot>' if add_generation_prompt }}"
    )
    assert trained(chat_with(source), exchanges(*TWO)) == ["one<end>", "two<end>"]
    calling = source.replace("== 'user'", "!= 'assistant'").replace(
        "{{ m.content }}", "{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}"
    )
    call = {"tool_calls": [{"name": "f"}]}
    assert trained(chat_with(calling), exchanges(call)) == ["f<end>"]


@pytest.mark.parametrize("flag", [{"weight": 0}, {"weight": 0.0}, {"train": False}])
def test_a_turn_of_no_weight_is_not_scored(flag):
    chat = chat_with(tiny.TEMPLATE)
    assert trained(chat, exchanges(TWO[0] | flag, TWO[1] | {"weight": 1})) == ["two<end>"]
    assert trained(chat, exchanges(TWO[0], TWO[1] | flag)) == ["one<end>"]


@pytest.mark.parametrize(
    "demand",
    [
        "messages[0].role != 'system'",
        "messages[0].content != 's'",
        "not tools",
        "messages | selectattr('role', 'eq', 'user') | map(attribute='content') | max != 'q'",
        "'<think>' in messages[-1].content",
        "messages | length == 2 and messages[0].role == 'user'",
    ],
)
def test_a_template_that_rejects_the_probes_costs_no_record(demand):
    guard = "{% if " + demand + " %}{{ raise_exception('no') }}{% endif %}"
    chat = chat_with(template("{{ m.content }}", before=guard))
    found = trained(chat, exchanges(*TWO, system=["s"]), tools=[{"name": "f"}])
    assert found == ["one<end>", "two<end>"]


def test_a_template_that_changes_the_marks_costs_no_record():
    chat = chat_with(
        template("{{ m.content }}").replace("else %}{{ m.content", "else %}{{ m.content | lower")
    )
    assert trained(chat, exchanges(*TWO)) == ["one<end>", "two<end>"]
