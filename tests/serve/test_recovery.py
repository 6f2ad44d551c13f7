"""A real server process in which some steps fail."""

import json

import faulty_server
import httpx
import pytest
import served

POISONED = faulty_server.POISONED
HEALTHY = POISONED[:-1]
# With the end token barred, every answer runs to its limit.
OPTIONS = {"max_tokens": 20, "temperature": 0, "logit_bias": {0: -100}}


@pytest.fixture(scope="module")
def server(target_folder, drafter_folder):
    # With no queue, a failed request that still counted would get later ones refused.
    flags = ["--drafter", drafter_folder, "--depth", 3, "--batch-size", 2, "--max-queue", 0]
    with served.running(target_folder, *flags, program=[faulty_server.__file__]) as server:
        yield server


def complete(server, prompt, **options):
    body = {"prompt": prompt, **OPTIONS, **options}
    return httpx.post(f"{server.url}/v1/completions", json=body, timeout=60)


def test_a_failed_step_drops_its_batch_and_the_server_goes_on(server):
    before = complete(server, [HEALTHY, HEALTHY[::-1]]).json()
    assert before["usage"]["completion_tokens"] == 40
    failures = served.metrics(server.url).get('requests_total{outcome="failed"}', 0)

    failed = complete(server, [HEALTHY[::-1], POISONED])
    assert failed.status_code == 500
    assert "decoding failed" in failed.json()["error"]["message"]
    assert "planted fault" not in failed.text
    assert served.logged(server, "A step failed (planted fault)")

    after = complete(server, [HEALTHY, HEALTHY[::-1]]).json()
    assert after["choices"] == before["choices"]
    # Nothing that the failed core had cached is trusted, and none of its slots is still held.
    assert after["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    metrics = served.metrics(server.url)
    assert metrics["slots_taken"] == 2
    assert metrics['requests_total{outcome="failed"}'] == failures + 2
    assert httpx.get(f"{server.url}/health", timeout=60).status_code == 200


def test_a_stream_ends_with_the_error_of_its_failed_step(server):
    counter = 'refused_total{status="500"}'
    errors = served.metrics(server.url).get(counter, 0)
    lines = complete(server, POISONED, stream=True).text.splitlines()
    *chunks, error, done = [line.removeprefix("data: ") for line in lines if line]
    assert chunks
    assert all("choices" in json.loads(chunk) for chunk in chunks)
    assert "decoding failed" in json.loads(error)["error"]["message"]
    assert done == "[DONE]"
    assert served.metrics(server.url)[counter] == errors + 1
    assert "200 id=" in (line := served.logged(server, json.loads(chunks[0])["id"]))
    assert "error=server_error" in line
    assert complete(server, HEALTHY).status_code == 200
