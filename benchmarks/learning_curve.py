"""What `serve --learn` gains on unseen prompts, what it costs, and its curve of speed.

    sql, support, french   200 requests of one kind and at most five idle minutes, from --drafter
    nothing                600 of --prompts and at most ten idle minutes, with no drafter
    swaps                  answers under a swap every second, against plain decoding's
    latency                one client, while a round trains, against a server that does not learn
    speed                  the SQL drafter after each wave of requests. It draws the curve

SQL comes in three waves, which share the idle time, and the others in one. Results go to
 OUT/results.json, and a run that was stopped goes on from its last wave. The last three
need `sql`, and only the last two are timed. Every figure is for a chain of three and no suffix
automaton. The traffic comes 32 at a time, with no drafts, which is quicker and stores the same.
"""

import argparse
import json
import shutil
import signal
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import learning_prompts
import matplotlib
import psutil
from learning_prompts import KINDS, Chat
from matplotlib.figure import Figure

import foredraft
from foredraft.data.readers.prompts import as_examples, read_prompts
from foredraft.engine.config import DecodingConfig
from foredraft.engine.runner import Runner
from foredraft.engine.setup import EngineConfig, Setup
from foredraft.learn.folder import LearnFolder
from foredraft.methods.checkpoint.learning_record import LearningRecord

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import served

NEW_TOKENS = 128
TEST_CLIENTS = 8
CHAIN = "--draft-schedule", json.dumps({TEST_CLIENTS: 3}), "--no-suffix", "--no-log-requests"
WAVES = {"sql": (64, 128, 200), "support": (200,), "french": (200,), "nothing": (600,)}
UNSEEN = 32
UNSEEN_MIXED = 48
MAX_MIXED_CHARACTERS = 400  # longer prompts would only add prefill
STAGES = [*WAVES, "swaps", "latency", "speed"]


def ask(url: str, chats: list[Chat], clients: int, **fields: object) -> list[str]:
    def one(chat: Chat) -> str:
        body = {"messages": chat, "max_tokens": NEW_TOKENS} | fields
        reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
        return reply["choices"][0]["message"]["content"]

    with httpx.Client(base_url=url, timeout=600) as client, ThreadPoolExecutor(clients) as pool:
        return list(pool.map(one, chats))


def measure_acceptance(url: str, chats: list[Chat]) -> tuple[float, list[str]]:
    """With `store: false`, so that they stay unseen."""
    before = served.metrics(url)
    answers = ask(url, chats, TEST_CLIENTS, store=False)
    after = served.metrics(url)
    tokens, passes = (
        after[name] - before.get(name, 0)
        for name in ('tokens_total{kind="completion"}', "passes_total")
    )
    return (tokens - len(chats)) / passes, answers


def plain_answers(target: str, chats: list[Chat]) -> list[str]:
    completions = foredraft.Engine.load(target).generate_batch(
        chats, max_new_tokens=NEW_TOKENS, batch_size=32
    )
    return [completion.message["content"] for completion in completions]


def traffic_and_unseen(kind: str, args: argparse.Namespace) -> tuple[list[Chat], list[Chat]]:
    count = WAVES[kind][-1]
    if kind in KINDS:
        generate = learning_prompts.generate
        return generate(kind, count, unseen=False), generate(kind, UNSEEN, unseen=True)
    texts = dict.fromkeys(row.prompt for row in read_prompts(args.prompts))
    chats = [[{"role": "user", "content": t}] for t in texts if len(t) <= MAX_MIXED_CHARACTERS]
    if len(chats) < count + UNSEEN_MIXED:
        sys.exit(f"--prompts has under {count + UNSEEN_MIXED} distinct short prompts; give more")
    return chats[:count], chats[-UNSEEN_MIXED:]


def learn(kind: str, args: argparse.Namespace) -> dict:
    traffic, unseen = traffic_and_unseen(kind, args)
    folder = args.out / kind
    start = ("--drafter", args.drafter) if kind in KINDS else ()
    max_idle = 300 if start else 600
    path = args.out / f"{kind}.json"
    state = {"served": 0, "learnt": 0, "idle_seconds": 0.0}
    state |= json.loads(path.read_text()) if path.exists() else {}

    def note(**progress: object) -> None:
        state.update(progress)
        path.write_text(json.dumps(state))

    with served.running(args.target, "--learn", folder, *start, *CHAIN) as server:
        if start and "before" not in state:
            before, first_answers = measure_acceptance(server.url, unseen)
            note(before=before, first_answers=first_answers)
        for end in WAVES[kind]:
            if state["served"] < end:
                ask(server.url, traffic[state["served"] : end], clients=32)
                note(served=end)
            if state["learnt"] < end:
                began = time.monotonic() - state["idle_seconds"]
                # It is idle until there is nothing left to learn, or until the time is up.
                while (
                    served.metrics(server.url)["learn_pending"] and state["idle_seconds"] < max_idle
                ):
                    time.sleep(1)
                    note(idle_seconds=time.monotonic() - began)
                keep_drafter(folder, args.out / f"{kind}-{end}")
                note(learnt=end)
        after, answers = measure_acceptance(server.url, unseen)
        metrics = served.metrics(server.url)
        print(*(line for line in server.said if "rafter" in line or "train" in line), sep="")
    expected = plain_answers(args.target, unseen)
    compared = [
        *zip(answers, expected, strict=True),
        *zip(state.get("first_answers", ()), expected, strict=False),
    ]
    before = state.get("before", 1.0)
    return {
        "before": before,
        "after": after,
        "gain": after / before - 1,
        "idle_seconds": state["idle_seconds"],
        "version": metrics["drafter_version"],
        "learnt_tokens": metrics["learn_tokens_total"],
        "answers": len(compared),
        "identical": sum(ours == plain for ours, plain in compared),
    }


def swaps(args: argparse.Namespace) -> dict:
    """SIGHUP makes the same swap as a round does, and can be had in the middle of requests."""
    _, unseen = traffic_and_unseen("sql", args)
    folder = emptied(args.out / "swaps")
    drafters = [args.out / f"sql-{end}" for end in WAVES["sql"]]
    flags = "--learn", folder, "--drafter", drafters[0], *CHAIN
    with served.running(args.target, *flags) as server, ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask, server.url, unseen, TEST_CLIENTS, store=False)
        while not asking.done():
            drafters.append(drafters.pop(0))
            shutil.copyfile(drafters[0] / "model.safetensors", folder / "next")
            (folder / "next").replace(folder / "model.safetensors")
            server.process.send_signal(signal.SIGHUP)
            time.sleep(1)
        metrics = served.metrics(server.url)
    assert metrics['drafter_swaps_total{reason="reloaded"}'] > 0
    pairs = zip(asking.result(), plain_answers(args.target, unseen), strict=True)
    return {
        "swaps": metrics['drafter_swaps_total{reason="reloaded"}'],
        "answers": len(unseen),
        "identical": sum(ours == plain for ours, plain in pairs),
    }


def latency(args: argparse.Namespace) -> dict:
    """Both have the same drafter, and each request interrupts the trainer in a step."""
    _, unseen = traffic_and_unseen("sql", args)
    folder = LearnFolder(emptied(args.out / "latency"))
    LearningRecord().write(folder.path)
    shutil.copytree(LearnFolder(args.out / "sql").store, folder.store)  # so a round is due
    flags = "--drafter", args.drafter, *CHAIN
    seconds: dict[str, list[float]] = {"learning": [], "not_learning": []}
    with (
        served.running(args.target, *flags) as usual,
        served.running(args.target, *flags, "--learn", folder.path) as learning,
    ):

        def time_request(name: str, url: str, chat: Chat) -> None:
            time.sleep(1)
            start = time.perf_counter()
            ask(url, [chat], clients=1)
            seconds[name].append(time.perf_counter() - start)

        for server in (usual, learning):
            ask(server.url, [[{"role": "user", "content": "Hello"}]], clients=1)
        deadline = time.monotonic() + 60
        while not any(folder.path.glob("private/round-*/metrics.jsonl")):
            assert time.monotonic() < deadline, learning.said
            time.sleep(0.2)
        process = psutil.Process(learning.process.pid)
        (trainer,) = process.children()
        trained_from = sum(trainer.cpu_times()[:2])
        for chat in unseen[:24]:
            time_request("learning", learning.url, chat)
            process.suspend()  # or it would resume its trainer beside the other server
            assert trainer.status() == psutil.STATUS_STOPPED
            time_request("not_learning", usual.url, chat)
            process.resume()
        trainer_seconds = sum(trainer.cpu_times()[:2]) - trained_from
        assert served.metrics(learning.url)["drafter_version"] == 0
    medians = {name: statistics.median(values) for name, values in seconds.items()}
    ratio = medians["learning"] / medians["not_learning"]
    return medians | {"ratio": ratio, "trainer_cpu_seconds": trainer_seconds}


def speed(args: argparse.Namespace) -> dict:
    """All contestants take turns at each prompt, since the machine drifts. Prefill is left out."""
    _, unseen = traffic_and_unseen("sql", args)
    options = DecodingConfig(depth=3, width=1, suffix=False, max_new_tokens=NEW_TOKENS)
    drafters = {0: args.drafter} | {end: args.out / f"sql-{end}" for end in WAVES["sql"]}
    runners = {end: Runner(Setup(args.target, d, EngineConfig())) for end, d in drafters.items()}
    runners[None] = runners[0]  # for plain decoding
    finished = {name: [] for name in runners}
    for turn, example in enumerate(as_examples([unseen[-1], *unseen[:24]])):
        names = list(runners)
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            requests = runners[name].setup.requests([example], options)
            runners[name].decode(requests, options, drafting=name is not None)
            if turn:  # the first warms up
                finished[name] += requests

    def rate(requests: list) -> float:
        tokens = sum(each.num_new_tokens - 1 for each in requests)
        return tokens / sum(each.decode_seconds for each in requests)

    plain = finished.pop(None)
    curve = {
        name: {
            "speedup": rate(requests) / rate(plain),
            "tokens_per_second": rate(requests),
            "prompts": len(requests),
            "identical": sum(a.tokens == b.tokens for a, b in zip(requests, plain, strict=True)),
        }
        for name, requests in finished.items()
    }
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="SQL requests served", ylabel="speed against plain decoding")
    axes.plot([*curve], [point["speedup"] for point in curve.values()], marker="o")
    axes.set_xticks([*curve])
    axes.axhline(1, color="grey", linestyle="--")
    with matplotlib.rc_context({"svg.fonttype": "none", "font.family": "sans-serif"}):
        figure.savefig(args.out / "learning_curve.svg", metadata={"Date": None, "Creator": None})
    return curve


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def keep_drafter(folder: Path, copy: Path) -> None:
    emptied(copy)
    for path in (folder / "config.json", folder / "model.safetensors"):
        if path.exists():
            shutil.copy(path, copy)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target")
    parser.add_argument("--drafter", required=True)
    parser.add_argument("--prompts", required=True, help="mixed prompts, in a random order")
    parser.add_argument("--out", type=Path, required=True, help="a folder for this script alone")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    args = parser.parse_args()

    path = args.out / "results.json"
    if not path.exists():
        if args.out.exists() and any(args.out.iterdir()):
            parser.error(f"--out {args.out} holds something else")
        args.out.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    results = json.loads(path.read_text())
    others = {"swaps": swaps, "latency": latency, "speed": speed}
    for stage in args.stages:
        if stage not in results:
            results[stage] = others[stage](args) if stage in others else learn(stage, args)
            path.write_text(json.dumps(results, indent=2))
        print(stage, json.dumps(results[stage]), flush=True)


if __name__ == "__main__":
    main()
