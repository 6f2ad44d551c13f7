import json

import pytest
import tiny
from chats import chat_with, scored

from foredraft import ForedraftError
from foredraft.data.chat.masks import Masker
from foredraft.data.readers.examples import Columns, read_examples
from foredraft.datagen.options import DataConfig
from foredraft.datagen.tasks import Tasks
from foredraft.distributed.group import SINGLE_RANK

# Each has a habit of some real family's template.
TEMPLATES = {
    "trims, and marks its generations": (
        "{% for m in messages %}<|{{ m.role }}|>\n{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content | trim }}<|stop|>{% endgeneration %}{% else %}{{ m.content | trim }}<|stop|>"
        "{% endif %}{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}",
        ["<b>one<|stop|>", "two<|stop|>"],
        ["<b>one<|stop|>", "two<|stop|>"],
    ),
    "thinks only in the last turn": (
        "{% for m in messages %}<|{{ m.role }}|>{% if loop.last and m.role == 'assistant' %}<think>"
        "{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|><think>{% if not enable_thinking %}</think>"
        "{% endif %}{% endif %}",
        ["<b>one<end>", "hmm</think>two<end>"],
        ["<b>one<end>", "two<end>"],
    ),
    "never renders a thought": (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}<end>"
        "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% if enable_thinking %}<think>"
        "{% endif %}{% endif %}",
        ["<b>one<end>", "hmm\n</think>\n\ntwo<end>"],
        ["<b>one<end>", "two<end>"],
    ),
    "moves the system turn, and has no header": (
        "{% for m in messages[1:] if messages[0].role == 'system' %}{% if m.role == 'user' %}[INST]"
        "{% if loop.revindex <= 2 %}{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]"
        "{% else %}{{ m.content }}<end>{% endif %}{% else %}{% for m in messages %}"
        "{{ '[INST]' + m.content + '[/INST]' if m.role == 'user' else m.content + '<end>' }}"
        "{% endfor %}{% endfor %}",
        ["<b>one<end>", "two<end>"],
        ["<b>one<end>", "two<end>"],
    ),
    "has no tags": (
        "{% for m in messages %}{{ m.role | upper }}: {{ m.content }}{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}ASSISTANT: {% endif %}",
        ["<b>one\n", "two\n"],
        ["<b>one\n", "two\n"],
    ),
}


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_exactly_the_assistants_tokens_are_scored(name, thinking):
    template, with_thought, without = TEMPLATES[name]
    chat = chat_with(template)
    messages = turns(("system", "one"), ("user", " two "), ("assistant", "<b>one"))
    messages += turns(("user", "assistant"), ("assistant", "two"))
    messages[-1] |= {"reasoning_content": "hmm"} if thinking else {}
    found = Masker(chat, {"enable_thinking": thinking}).conversation(messages)
    assert scored(chat, found) == (with_thought if thinking else without)
    if not thinking:
        assert chat.spell(found.tokens) == chat.render(messages, {}, generating=False)


def test_calls_are_scored_and_their_results_are_not(tmp_path):
    template = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ c.function.name }}({{ c.function.arguments.x }}){% endfor %}<end>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    messages = turns(("user", "q"), ("assistant", None), ("tool", {"y": 1}))
    messages += turns(("assistant", "a"), ("assistant", "b"))
    messages[1]["tool_calls"] = [{"function": {"name": "f", "arguments": '{"x": 2}'}}]
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
    (record,), chat = read_examples(path, Columns()), chat_with(template)
    found = Masker(chat, {}).conversation([*record.messages, *record.answer])
    assert scored(chat, found) == ["f(2)<end>", "a<end>", "b<end>"]
    deaf = chat_with(template.replace("in messages", "in messages if m.role != 'tool'"))
    with pytest.raises(ForedraftError, match="drops its tool turn"):
        Masker(deaf, {}).conversation([*record.messages, *record.answer])


def test_messages_sharegpt_text_and_ids_give_the_same_conversation(target, tmp_path):
    pairs = [("user", "q"), ("assistant", "né"), ("user", "more"), ("assistant", "yes")]
    text = "<user>q<end><bot>né<end><user>more<end><bot>yes<end>"
    ids, chat = tiny.byte_tokenizer().encode(text), chat_with(tiny.TEMPLATE)
    shared = [{"from": "human" if r == "user" else "gpt", "value": v} for r, v in pairs]
    records = [{"messages": turns(*pairs)}, {"conversations": shared}, {"text": text}]
    for record in [*records, {"input_ids": ids}]:
        (data := tmp_path / "a.jsonl").write_text(json.dumps(record))
        tasks = Tasks(
            str(data), chat, target.spec, DataConfig(answers="data"), SINGLE_RANK, can_answer=False
        )
        (found,) = next(tasks.pending(None)).given
        assert found.tokens == ids
        assert scored(chat, (found.tokens, found.mask)) == ["né<end>", "yes<end>"]
