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

import foredraft
from foredraft.data.readers.prompts import read_prompts

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import served

ROUTE, KEPT = "/v1/chat/completions", 64
MALFORMED = ["{", '{"messages": 3}', '{"messages": [{}]}', '{"messages": [], "n": -1}', "\0"]
MALFORMED += [json.dumps({"messages": [{"role": "user", "content": "word " * 9000}]})]


def client(number: int, url: str, cases: list, deadline: float) -> Counter:
    generator, seen = random.Random(number), Counter()
    with httpx.Client(base_url=url, timeout=600) as http:
        while time.monotonic() < deadline:
            (body, solo), draw = generator.choice(cases), generator.random()
            if draw < 0.1:
                status = http.post(ROUTE, content=generator.choice(MALFORMED)).status_code
                seen["malformed, refused" if status == 400 else "WRONG STATUS"] += 1
            elif draw < 0.17:
                with suppress(httpx.TimeoutException):
                    http.post(ROUTE, json=body, timeout=0.01 + 10 * generator.random())
                seen["impatient"] += 1
            elif draw < 0.6:
                text, most = "", generator.randint(1, 9) if draw < 0.25 else None
                with http.stream("POST", ROUTE, json=body | {"stream": True}) as reply:
                    lines = (line for line in reply.iter_lines() if line.startswith("data: {"))
                    for count, line in enumerate(lines):
                        text += json.loads(line[6:])["choices"][0]["delta"].get("content", "")
                        if count == most:
                            break
                right = solo.startswith(text) if most else text == solo
                seen["WRONG TEXT" if not right else "dropped" if most else "streamed, exact"] += 1
            else:
                text = http.post(ROUTE, json=body).json()["choices"][0]["message"]["content"]
                seen["whole, exact" if text == solo else "WRONG TEXT"] += 1
    return seen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--drafter", required=True)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--cache-gb", default="0.3", help="small, so that requests must give way")
    args = parser.parse_args()

    engine, cases = foredraft.Engine.load(args.target), []
    for seed, row in enumerate(read_prompts(args.prompts, 60)):
        settings = {
            "seed": seed,
            "temperature": 0.8 * (seed % 3 == 0),
            "presence_penalty": 0.5 * (seed % 4 == 0),
        }
        body = {"messages": row.messages, "max_tokens": 8 + seed, **settings}
        cases.append(
            (body, engine.generate(row.messages, max_new_tokens=8 + seed, **settings).text)
        )
    flags = "--drafter", args.drafter, "--cache-gb", args.cache_gb
    with served.running(args.target, *flags) as server, ThreadPoolExecutor(args.clients) as pool:
        deadline, megabytes = time.monotonic() + 60 * args.minutes, []
        jobs = [pool.submit(client, n, server.url, cases, deadline) for n in range(args.clients)]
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
