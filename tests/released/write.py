"""Writes tests/released/files with release 0.1.0 (commit a37730f), and records what it computes.

    PYTHONPATH=CHECKOUT/src python tests/released/write.py

CHECKOUT is that commit with its kernels built. The script uses that release's internals, so it is
not updated when they change. The release stores absolute paths, so the work is done in a folder
with a neutral name.
"""

import argparse
import ast
import dataclasses
import inspect
import json
import os
import re
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
from foredraft.core.guess import Guess
from foredraft.data.rows import read_examples
from foredraft.engine.options import Decoding
from foredraft.methods.store import open_drafter
from foredraft.train.tasks import Tasks

import foredraft
from foredraft.cli import main as cli
from foredraft.core.span import Span
from foredraft.data.features import FeatureSet, Manifest
from foredraft.datagen.options import Data
from foredraft.engine.setup import Loading
from foredraft.serve.app import Service
from foredraft.serve.metrics import Metrics
from foredraft.serve.protocol import ChatBody, CompletionBody
from foredraft.targets.source import Placement, TargetSource
from foredraft.train import fill, learner

CHECKOUT = Path(foredraft.__file__).parents[2]
sys.path.insert(0, str(CHECKOUT / "tests"))
import tiny  # noqa: E402 (that release's own test models)

WORK = Path("/tmp/example")
FILES = Path(__file__).resolve().parent / "files"

SIZES = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_key_value_heads": 1}
PROMPT = "row 1"
CHAIN = {"max_new_tokens": 12, "depth": 3, "width": 1, "suffix": False}
ROWS = {"data": "rows.jsonl", "answer_tokens": 6, "write_batch_size": 1, "device": "cpu"}
TRAINING = {"learning_rate": 0.02, "batch_tokens": 32, "draft_vocab_size": 24}


def sharpen_attention(tensors):
    """A target this narrow would otherwise repeat one token, whatever its KV cache holds."""
    for name, tensor in tensors.items():
        if "self_attn" in name:
            tensor.mul_(2.5)


def write_inputs():
    tiny.make_target(WORK / "target", num_attention_heads=2, **SIZES)
    tiny.edit_tensors(WORK / "target", sharpen_attention)
    # Its heads do not divide its width, and its RoPE turns half of each head.
    odd = {"num_attention_heads": 3, "num_hidden_layers": 2, "pad_token_id": 0}
    tiny.make_target(WORK / "odd-target", "glm", tie_word_embeddings=True, **SIZES, **odd)
    rows = [{"prompt": f"row {number}"} for number in range(6)]
    # The release does not read these fields.
    extras = [{"context": f"c{number}"} for number in range(4)]
    extras += [{"system_prompt": "s"}, {"history": [["q", "a"]]}]
    richer = [row | extra for row, extra in zip(rows, extras, strict=True)]
    for name, listed in (("rows.jsonl", rows), ("richer.jsonl", richer)):
        (WORK / name).write_text("".join(json.dumps(row) + "\n" for row in listed))


def draft_logits(drafter_folder):
    """At depths 1 and 2, after a fixed text."""
    source = TargetSource("target", Placement(device="cpu"))
    target = source.load()
    drafter = open_drafter(drafter_folder, source, False).load(target)
    tokens = list(range(10, 20))
    drafter.reset(1)
    drafter.observe({1: Span.cut(tokens, 0, tiny.features_of(target, tokens, drafter.taps))})
    root = Guess(1, tokens[-1])
    first = drafter.expand([root])[0].tolist()
    second = drafter.expand([Guess(1, 20, 1, given=root.state)])[0].tolist()
    return [[round(value, 5) for value in logits] for logits in (first, second)]


def write_drafter(method):
    folder = Path("drafters", method)
    options = ROWS | TRAINING | {"method": method, "steps": 40}
    result = foredraft.train_drafter("target", folder, **options)
    engine = foredraft.Engine.load("target", folder, device="cpu")
    completion = engine.generate(PROMPT, **CHAIN)
    Path("handover", f"{method}.bin").write_bytes(engine.prefill(PROMPT, **CHAIN))
    with torch.inference_mode():
        logits = draft_logits(folder)
    if method != "eagle3":  # one whole finished run is enough
        (folder / "metrics.jsonl").unlink()
        (folder / "run.json").unlink()
    return {
        "options": options,
        "acceptance_length": result.acceptance_length,
        "token_ids": completion.token_ids,
        "target_passes": completion.target_passes,
        "logits": logits,
    }


def interrupt(owner, name, calls, work):
    """Run `work`, and press Ctrl-C during the given call of the method `owner.name`."""
    method, made = getattr(owner, name), []

    def counted(*arguments):
        made.append(name)
        if len(made) == calls:
            os.kill(os.getpid(), signal.SIGINT)
        return method(*arguments)

    with mock.patch.object(owner, name, counted), suppress(KeyboardInterrupt):
        work()
    assert len(made) == calls


def write_stopped_run(name, target, options, step):
    """Stopped after `step`. The recorded losses are those of a run that was left alone."""

    def train(out):
        return foredraft.train_drafter(target, out, **options)

    interrupt(learner.Learner, "update", step, lambda: train(name))
    result = train("scratch")
    figures = map(json.loads, Path("scratch/metrics.jsonl").read_text().splitlines())
    losses = [row["loss"] for row in figures if "loss" in row]
    shutil.rmtree("scratch")
    record = {"target": target, "options": options, "step": step, "losses": losses}
    return record | {"acceptance_length": result.acceptance_length}


def write_feature_sets():
    options = ROWS | {"taps": [1, 3], "storage": "int8"}

    def collect(out):
        return foredraft.collect_features("target", out, **options)

    collect("features")
    interrupt(fill._Shards, "add", 3, lambda: collect("half-features"))
    stored = FeatureSet(Path("features"), Manifest.read(Path("features")))
    conversations = [stored.conversation(index) for index in range(len(stored.lengths))]
    sums = [float(each.features.taps.abs().sum()) for each in stored.fetch(conversations)]
    return {"options": options, "tokens": [each.tokens for each in conversations], "sums": sums}


def stored_values():
    Path("handover").mkdir()
    plain = foredraft.Engine.load("target", device="cpu")
    Path("handover/plain.bin").write_bytes(plain.prefill(PROMPT, max_new_tokens=12))
    methods = ("eagle3", "dflash", "medusa", "mtp")
    values = {"prompt": PROMPT, "chain": CHAIN}
    values["drafters"] = {method: write_drafter(method) for method in methods}
    values["features"] = write_feature_sets()
    foredraft.export_drafter("drafters/eagle3", "export", to="trtllm")
    short = TRAINING | {"steps": 12, "device": "cpu"}
    early = ROWS | short | {"data": "richer.jsonl", "steps": 20, "taps": [1], "features": "online"}
    on_features = short | {"data": "features", "method": "medusa", "heads": 2}
    runs = {
        "half-run": ("target", ROWS | short | {"taps": [2]}, 6),
        "early-run": ("odd-target", early, 1),  # before it first saves a drafter
        "features-run": ("target", on_features, 6),
    }
    values["runs"] = {name: write_stopped_run(name, *run) for name, run in runs.items()}
    return values


def row_keys():
    """Records in each schema, with the key of each for the target's answers and for its own."""
    user = {"role": "user", "content": "q"}
    call = {"name": "f", "arguments": {"x": 1}}
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "output_text", "text": "a"}, "b"]
    turns = [("human", "q"), ("function_call", json.dumps(call)), ("observation", {"y": 2})]
    records = {
        "text": "q",
        "whole-text": {"text": "<user>q<end><bot>a<end>"},
        "context": {"Question": "q", "context": "c", "answer": 7},
        "instruction": {"instruction": "q", "input": "i", "context": "c", "output": "a"},
        "history": {"prompt": "q", "system": "s", "history": [["h", "i"]], "response": "a"},
        "thought": {"prompt": "q", "reasoning": "hm", "response": "a"},
        "turns": {"turns": ["q", "and?"], "chat_template_kwargs": {"enable_thinking": True}},
        "ids": {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]},
        "parts": {"messages": [user, {"role": "model", "content": parts, "weight": 1}]},
        "calls": {"messages": [user, {"role": "assistant", "tool_calls": [call]}], "tools": [call]},
        "functions": {
            "prompt": [user],
            "functions": [call],
            "completion": [user | {"role": "bot"}],
        },
        "sharegpt": {"conversations": json.dumps([{"from": f, "value": v} for f, v in turns[:2]])},
        "result": {"conversations": [{"from": f, "value": v} for f, v in turns]},
        "image": {"prompt": "q", "image": "cat.png", "response": "a"},
    }
    path, recorded = WORK / "scratch.jsonl", {}
    for name, record in records.items():
        path.write_text(json.dumps(record))
        (row,) = read_examples(path, Data())
        recorded[name] = {"record": record}
        for answers in ("target", "data"):
            tasks = mock.Mock(options=Data(answers=answers))
            recorded[name][answers] = Tasks._origin(tasks, row)
    path.unlink()
    return recorded


def flags_of(command):
    parser = cli._parser([command])
    (commands,) = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    return {
        flag: {"nargs": action.nargs, "choices": action.choices and list(action.choices)}
        for action in commands.choices[command]._actions
        for flag in action.option_strings
    }


def parameters_of(function):
    return [
        [name, parameter.kind.name, repr(parameter.default)]
        for name, parameter in inspect.signature(function).parameters.items()
    ]


def public_interface():
    flags = {command: flags_of(command) for command in cli._COMMANDS}
    functions, fields = {}, {}
    for name in foredraft.__all__:
        member = getattr(foredraft, name)
        if dataclasses.is_dataclass(member):
            fields[name] = [field.name for field in dataclasses.fields(member)]
        elif inspect.isfunction(member):
            functions[name] = parameters_of(member)
        else:
            for method in vars(member):
                if not method.startswith("_") and inspect.isroutine(getattr(member, method)):
                    functions[f"{name}.{method}"] = parameters_of(getattr(member, method))
    routes = Service(*[mock.MagicMock()] * 8).app().routes
    manual = (CHECKOUT / "docs/contributing.md").read_text()
    plug_in = ast.parse(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    return {
        "names": foredraft.__all__,
        "functions": functions,
        "fields": fields,
        "keywords": {"load": [*Loading.model_fields], "generate": [*Decoding.model_fields]},
        "flags": flags,
        "routes": [[*route.methods, route.path] for route in routes],
        "bodies": {"chat": [*ChatBody.model_fields], "text": [*CompletionBody.model_fields]},
        "metrics": {
            family.name: family.type
            for family in Metrics().registry.collect()
            if family.name.startswith("foredraft")
        },
        "plug_in_imports": {
            node.module: [alias.name for alias in node.names]
            for node in plug_in.body
            if isinstance(node, ast.ImportFrom)
        },
    }


def write_record(path, record):
    """JSON with a line for each second-level entry, so that it can be read and compared."""

    def spelled(value):
        if not isinstance(value, dict):
            return json.dumps(value)
        lines = [f"  {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + "\n }"

    sections = [f" {json.dumps(name)}: {spelled(value)}" for name, value in record.items()]
    path.write_text("{\n" + ",\n".join(sections) + "\n}\n")


def main():
    WORK.mkdir()
    os.chdir(WORK)
    write_inputs()
    write_record(WORK / "values.json", stored_values())
    write_record(WORK / "keys.json", {"rows": row_keys()})
    write_record(WORK / "interface.json", public_interface())
    for plot in WORK.rglob("training.png"):  # each is larger than its drafter, and nothing reads it
        plot.unlink()
    shutil.rmtree(FILES, ignore_errors=True)
    shutil.move(WORK, FILES)


if __name__ == "__main__":
    main()
