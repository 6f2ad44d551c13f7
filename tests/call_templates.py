"""A small chat template for each family's tool calls, and a model of bytes that has its tags."""

import random
import re

import chats
import tiny

from foredraft.data.readers.examples import Example
from foredraft.engine.config import DecodingConfig
from foredraft.engine.request_builder import ReplySupport, RequestBuilder

_DEEPSEEK = {
    key: "<\uff5ctool\u2581" + words.replace(" ", "\u2581") + "\uff5c>"
    for key, words in {
        "ALL": "calls begin",
        "DONE": "calls end",
        "ONE": "call begin",
        "END": "call end",
        "SEP": "sep",
    }.items()
}
_JSON = "{{ f.arguments | tojson }}"
_VALUE = "{{ v if v is string else v | tojson }}"
_GEMMA_VALUE = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v.items() %}{{ k }}:{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def _template(call, between="", before="", after="", shows_tools=True, thinks=True):
    """`call` spells the function `f`."""
    return (
        ("{% if tools %}<user>{{ tools | tojson }}<end>{% endif %}" if shows_tools else "")
        + "{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<user>' }}"
        + ("{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}" if thinks else "")
        + "{{ m.content }}{% if m.tool_calls %}"
        + before
        + "{% for c in m.tool_calls %}{% set f = c.function %}"
        + call
        + ("{{ '' if loop.last else '" + between + "' }}{% endfor %}")
        + after
        + "{% endif %}<end>{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
    )


def _deepseek(call, between):
    text = _template(call, between, before="ALL", after="DONE", shows_tools=False)
    return re.sub("|".join(_DEEPSEEK), lambda found: _DEEPSEEK[found[0]], text)


_OBJECT = '{"name": "{{ f.name }}", "arguments": ' + _JSON + "}"
# By the name that start-up prints.
TEMPLATES = {
    "Hermes (Qwen)": _template(f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n"),
    "Qwen XML": _template(
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
        "<parameter={{ k }}>\n" + _VALUE + "\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        "\n",
    ),
    "GLM": _template(
        "<tool_call>{{ f.name }}\n{% for k, v in f.arguments.items() %}<arg_key>{{ k }}</arg_key>\n"
        "<arg_value>" + _VALUE + "</arg_value>\n{% endfor %}</tool_call>",
        "\n",
    ),
    "Gemma 4": _GEMMA_VALUE
    + _template("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"),
    "Mistral": _template("[TOOL_CALLS]{{ f.name }}[ARGS]" + _JSON),
    "Mistral's list": _template(_OBJECT, ", ", before="[TOOL_CALLS][", after="]"),
    "DeepSeek V3": _deepseek("ONEfunctionSEP{{ f.name }}\n```json\n" + _JSON + "\n```END", "\n"),
    "DeepSeek V3.1": _deepseek("ONE{{ f.name }}SEP" + _JSON + "END", ""),
    "Llama": _template(_OBJECT.replace('"arguments"', '"parameters"'), thinks=False),
    "Harmony (gpt-oss)": (
        "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}"
        "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant"
        "{% endif %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|channel|>"
        "commentary to=functions.{{ f.name }} <|constrain|>json<|message|>" + _JSON + "{% else %}"
        "<|channel|>final<|message|>{{ m.content }}{% endif %}<end>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
    "plain JSON": tiny.TEMPLATE,
}
_TAG = r"</?(?:think|tool_call|tool_response|arg_\w+)>|<[|\uff5c][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]"


def model_with(template, tags="special"):
    """The template's tags are "special" tokens, "added" ones, or plain "text"."""
    tokenizer = tiny.byte_tokenizer(template)
    if tags != "text":
        tokenizer.add_tokens(
            sorted(set(re.findall(_TAG, template)) - {*tiny.SPECIAL}), tags == "special"
        )
    return ReplySupport(chats.chat_with(None, tokenizer))


def request_for(model, prompt="Hello", **options):
    builder = RequestBuilder(model, DecodingConfig(max_new_tokens=2000, **options), 100_000)
    return builder.request(builder.encode(Example(prompt, "the prompt")), 0, None)


def message_of(request):
    prompt = request.tokens[: request.prompt_length]
    return request.reply.message(prompt, request.text_tokens, (), 0)


def write_randomly(request, chat, seed):
    """Emit any tokens that the constraint allows. Those that close something are likelier."""
    rng = random.Random(seed)
    closing = {token for character in '"]},' for token in chat.tokenize(character, special=False)}
    closing |= set(chat.added_tokens.values())
    tags = [chat.tokenize(tag, False) for tag in ("</think>", "</parameter>", "</arg_value>")]
    tags.append(chat.tokenize('<|"|>', False))
    while not request.finish_reason:
        allowed = (~request.constraint.barred()).nonzero()[0].tolist()
        tokens = [rng.choice(allowed)]
        if rng.random() < 0.3:
            tokens = [rng.choice([each for each in allowed if each in closing] or allowed)]
        elif len(allowed) > 100 and rng.random() < 0.3:
            tokens = rng.choice(tags)
        for token in tokens:
            if request.finish_reason or not request.constraint.allows(token):
                break
            request.emit(token, from_draft=False)
