"""Real server processes whose drafter changes while they run."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import httpx
import learning
import psutil
import served
import tiny

from foredraft import Engine

CHAIN = "--depth", 3, "--width", 1, "--no-suffix"


def ask(server, texts, **options):
    def one(text):
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 24} | options
        reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
        return reply["choices"][0]["message"]["content"]

    with httpx.Client(base_url=server.url, timeout=60) as client, ThreadPoolExecutor(8) as pool:
        return list(pool.map(one, texts))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_learns_from_nothing_across_a_kill(tmp_path):
    target_folder = learning.easy(tiny.make_target(tmp_path / "target"))
    plain = Engine.load(target_folder, device="cpu")
    folder, log = tmp_path / "learnt", tmp_path / "log.jsonl"
    flags = "--learn", folder, "--learn-rate", 0.01, "--log-conversations", log, *CHAIN
    texts = learning.prompts(0, 64)
    expected = [each.message["content"] for each in plain.generate_batch(texts, max_new_tokens=24)]
    with served.running(target_folder, *flags) as server:
        ask(server, ["a secret"], store=False)
        body = {"input": "another", "max_output_tokens": 9, "store": False}
        assert not httpx.post(f"{server.url}/v1/responses", json=body, timeout=60).json()["store"]
        assert ask(server, texts) == expected
        children = psutil.Process(server.process.pid).children
        learning.until(lambda: children() and len(list(folder.glob("private/store/0*"))) >= 64)
        (trainer,) = children()
    learning.until(lambda: has_ended(trainer))
    assert len(list(folder.glob("private/store/0*"))) == 64

    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert len(records) == 66 and datetime.fromisoformat(records[0]["time"]).tzinfo
    cut = {
        (r["target_passes"], r["acceptance_length"])
        for r in records[2:]
        if r["finish_reason"] == "length"
    }
    assert cut == {(23, 1.0)}

    with served.running(target_folder, *flags) as server:
        learning.until(lambda: not served.metrics(server.url)["learn_pending"])
        served.logged(server, "Drafter version 1 is live")
        assert ask(server, texts) == expected
        figures = served.metrics(server.url)
    assert figures["drafter_version"] == figures['drafter_swaps_total{reason="learnt"}'] == 1
    assert figures["acceptance_length"] > 1.2 and figures["learn_tokens_total"] > 500
    assert Engine.load(target_folder, folder).generate(texts[0]).text.startswith(expected[0][:9])


def test_sighup_reloads_the_drafter_and_a_bad_one_is_left_out(
    target, target_folder, drafter_folder, plain, tmp_path
):
    folder = tiny.save_trainable(tiny.make_trainable(target), target, tmp_path / "drafter")
    expected = [plain.generate(each, max_new_tokens=24).message["content"] for each in tiny.PROMPTS]
    with served.running(target_folder, "--drafter", folder, *CHAIN) as server:

        def passes():
            before = served.metrics(server.url)["passes_total"]
            assert ask(server, tiny.PROMPTS) == expected
            return served.metrics(server.url)["passes_total"] - before

        def reload(said):
            server.process.send_signal(signal.SIGHUP)
            served.logged(server, said)

        untrained = passes()
        tiny.edit_tensors(folder, lambda tensors: tensors["fc.weight"].fill_(float("nan")))
        reload("fc.weight that are not finite")
        (folder / "config.json").write_text("{")
        reload("the old one goes on: cannot read")
        assert passes() == untrained
        shutil.copytree(drafter_folder, folder, dirs_exist_ok=True)
        reload("Drafter version 1 is live")
        assert passes() < 0.9 * untrained
