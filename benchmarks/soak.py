"""Many clients for some minutes, some of them rude. Each valid request must get its solo answer."""

import argparse
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
from structured_cases import CASES

import foredraft
from foredraft.data.readers.prompts import read_prompts

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import served

ROUTE, KEPT = "/v1/chat/completions", 64
MALFORMED = ["{", '{"messages": 3}', '{"messages": [{}]}', '{"messages": [], "n": -1}', "\0"]
MALFORMED += [json.dumps({"messages": [{"role": "user", "content": "word " * 9000}]})]


def oversized() -> list[str]:
    """Bodies that must be refused without harm to the others."""
    hi = [{"role": "user", "content": "hi"}]
    chain = "".join(f'r{n}: r{n + 1} "a"?\n' for n in range(9000))
    bodies = [
        {"messages": [{"role": "user", "content": "The quick brown fox jumps. " * 55_000}]},
        {"messages": [{"role": "user", "content": "<|im_end|>" * 300_000}]},
        {"messages": hi * 5000},
        {"messages": hi, "metadata": {"a": [[]] * 500_000}},
        {"messages": hi, "prediction": {"type": "content", "content": "word " * 300_000}},
        {"messages": hi, "guided_json": {"enum": [f"v{n}" for n in range(50_000)]}},
        {"messages": hi, "guided_grammar": f'start: r0\n{chain}r9000: "a"'},
    ]
    return [json.dumps(body) for body in bodies]


def said(message: dict) -> str:
    """The text and the calls of a message, or of a delta."""
    calls = [json.dumps(call["function"]) for call in message.get("tool_calls", ())]
    return (message.get("content") or "") + "".join(calls)


def solo_cases(target: str, prompts: str, count: int) -> list[tuple[str, dict, str]]:
    """Each case's kind and body, and its answer alone with no drafts."""
    engine = foredraft.Engine.load(target)
    cases = []
    for seed, row in enumerate(read_prompts(prompts, count)):
        settings = {
            "seed": seed,
            "temperature": 0.8 * (seed % 5 < 2),
            "presence_penalty": 0.5 * (seed % 4 == 0),
        }
        kind = ("text", "schema", "tool")[seed % 3]
        prompt, schema = CASES[seed % len(CASES)]
        messages = row.messages if kind == "text" else [{"role": "user", "content": prompt}]
        max_tokens = 8 + seed if kind == "text" else 64
        in_body = {}
        in_python = {}
        if kind == "schema":
            in_body = {
                "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}
            }
            in_python = {"json_schema": schema}
        elif kind == "tool":
            function = {"name": "report", "parameters": schema, "strict": True}
            settings["tools"] = [{"type": "function", "function": function}]
            settings["tool_choice"] = "required"
        solo = engine.generate(
            messages, max_new_tokens=max_tokens, nodes=0, **settings, **in_python
        )
        body = {"messages": messages, "max_tokens": max_tokens, **settings, **in_body}
        cases.append((kind, body, said(solo.message)))
    return cases


def client(number: int, url: str, cases: list, too_large: list[str], deadline: float) -> Counter:
    generator, seen = random.Random(number), Counter()
    with httpx.Client(base_url=url, timeout=600) as http:
        while time.monotonic() < deadline:
            (kind, body, solo), draw = generator.choice(cases), generator.random()
            if draw < 0.1:
                status = http.post(ROUTE, content=generator.choice(MALFORMED)).status_code
                seen["malformed, refused" if status == 400 else "WRONG STATUS"] += 1
            elif draw < 0.2:
                status = http.post(ROUTE, content=generator.choice(too_large)).status_code
                seen["oversized, refused" if status in (400, 413) else "WRONG STATUS"] += 1
            elif draw < 0.27:
                with suppress(httpx.TimeoutException):
                    http.post(ROUTE, json=body, timeout=0.01 + 10 * generator.random())
                seen["impatient"] += 1
            elif draw < 0.65:
                text, most = "", generator.randint(1, 9) if draw < 0.35 else None
                with http.stream("POST", ROUTE, json=body | {"stream": True}) as reply:
                    lines = (line for line in reply.iter_lines() if line.startswith("data: {"))
                    for count, line in enumerate(lines):
                        text += said(json.loads(line[6:])["choices"][0]["delta"])
                        if count == most:
                            break
                right = solo.startswith(text) if most else text == solo
                seen["WRONG TEXT" if not right else "dropped" if most else f"{kind}, exact"] += 1
            else:
                text = said(http.post(ROUTE, json=body).json()["choices"][0]["message"])
                seen[f"{kind}, exact" if text == solo else "WRONG TEXT"] += 1
    return seen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--drafter", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--cases", type=int, default=60, help="different valid requests")
    parser.add_argument("--cache-gb", default="0.3", help="small, so that requests must give way")
    args = parser.parse_args()

    cases = solo_cases(args.target, args.prompts, args.cases)
    too_large = oversized()
    flags = "--drafter", args.drafter, "--cache-gb", args.cache_gb
    with served.running(args.target, *flags) as server, ThreadPoolExecutor(args.clients) as pool:
        deadline, megabytes = time.monotonic() + 60 * args.minutes, []
        jobs = [
            pool.submit(client, n, server.url, cases, too_large, deadline)
            for n in range(args.clients)
        ]
        for _ in range(10):
            time.sleep(6 * args.minutes)
            megabytes.append(served.metrics(server.url)["process_resident_memory_bytes"] / 1e6)
        seen = sum((job.result() for job in jobs), Counter())
        time.sleep(2)
        end = served.metrics(server.url)
    state = {
        key: int(end[key])
        for key in ("requests_running", "requests_waiting", "slots_taken", "preemptions")
    }
    print(dict(seen), state, "Resident MB:", *(f"{each:.0f}" for each in megabytes))
    leaked = state["requests_running"] or state["requests_waiting"] or state["slots_taken"] > KEPT
    sys.exit(bool(leaked or any("WRONG" in kind for kind in seen)))


if __name__ == "__main__":
    main()
