"""Programs written against release 0.1.0 keep working: additions pass, and removals fail."""

import argparse
import dataclasses
import functools
import importlib
import inspect
from pathlib import Path

import httpx
import pytest
import served

import foredraft
from foredraft.cli import main as cli
from foredraft.serve.protocol import ChatBody, CompletionBody

TARGET = Path(__file__).parent / "files" / "target"
COMMANDS = ["train", "collect", "generate", "bench", "export", "doctor", "serve"]
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")
NO_DEFAULT = repr(inspect.Parameter.empty)


def parser_of(command):
    actions = cli._parser([command])._actions
    (commands,) = [action for action in actions if isinstance(action, argparse._SubParsersAction)]
    return commands.choices[command]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_takes_what_it_took(command, interface):
    actions = parser_of(command)._option_string_actions
    assert interface["flags"][command].keys() - actions.keys() == set()
    for flag, released in interface["flags"][command].items():
        action = actions[flag]
        widened = released["nargs"] is None and action.nargs in ("+", "?")
        assert action.nargs == released["nargs"] or widened, flag
        if action.choices is not None:
            assert released["choices"] and set(released["choices"]) <= set(action.choices), flag


def test_the_public_names_and_the_results_fields_remain(interface):
    assert set(interface["names"]) <= set(foredraft.__all__)
    for name, released in interface["fields"].items():
        fields = [field.name for field in dataclasses.fields(getattr(foredraft, name))]
        assert fields[: len(released)] == released


def test_every_call_still_binds(interface):
    for name, released in interface["functions"].items():
        function = functools.reduce(getattr, name.split("."), foredraft)
        parameters = inspect.signature(function).parameters
        positional = [each for each, kind, _ in released if kind in POSITIONAL]
        now_positional = [each.name for each in parameters.values() if each.kind.name in POSITIONAL]
        assert now_positional[: len(positional)] == positional, name
        for parameter, kind, default in released:
            if kind not in VARIADIC and default != NO_DEFAULT:
                assert repr(parameters[parameter].default) == default, (name, parameter)
        required = [
            each
            for each, kind, default in released
            if kind not in VARIADIC and default == NO_DEFAULT
        ]
        inspect.signature(function).bind(**dict.fromkeys(required))


def test_the_engine_takes_every_keyword(interface):
    """A known keyword is refused for its value, and an unknown one for its name."""
    engine = foredraft.Engine.load(TARGET, device="cpu")
    calls = {
        "load": functools.partial(foredraft.Engine.load, TARGET),
        "generate": functools.partial(engine.generate, "hi"),
    }
    for method, keywords in interface["keywords"].items():
        for keyword in keywords:
            with pytest.raises(foredraft.ForedraftError, match="cannot be"):
                calls[method](**{keyword: object()})


def test_a_plug_in_imports_what_the_manual_told_it_to(interface):
    for module, names in interface["plug_in_imports"].items():
        assert set(names) <= set(dir(importlib.import_module(module))), module


def test_request_bodies_keep_their_fields(interface):
    assert set(interface["bodies"]["chat"]) <= set(ChatBody.model_fields)
    assert set(interface["bodies"]["text"]) <= set(CompletionBody.model_fields)


def test_the_server_has_every_route_and_metric(interface):
    bodies = {
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2},
        "/v1/completions": {"prompt": "hi", "max_tokens": 2},
    }
    with served.running(TARGET, "--device", "cpu") as server:
        for method, path in interface["routes"]:
            url = server.url + path.replace("{name:path}", TARGET.name)
            assert httpx.request(method, url, json=bodies.get(path), timeout=60).is_success, path
        lines = httpx.get(f"{server.url}/metrics", timeout=60).text.splitlines()
    for name, kind in interface["metrics"].items():
        suffix = "_total" if kind == "counter" else ""
        assert f"# TYPE {name}{suffix} {kind}" in lines
