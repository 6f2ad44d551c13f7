import asyncio

import httpx
import pytest

from foredraft.serve.errors import ApiError
from foredraft.serve.request_log import RequestLog, mark_failed
from foredraft.serve.response_events import ResponseEvents
from foredraft.serve.responses import json_response
from foredraft.serve.responses_api import ResponsesBody


def test_a_fault_of_ours_gets_one_line_that_does_not_quote_the_request(caplog):
    async def faulty(scope, receive, send):
        raise KeyError((await receive())["body"])

    async def ask():
        app = RequestLog(faulty, lambda _, error: json_response(error.body, error.status), False)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.post("http://127.0.0.1/", content="SECRET")

    reply = asyncio.run(ask())
    assert (reply.status_code, reply.json()["error"]["type"]) == (500, "server_error")
    (record,) = [each for each in caplog.records if each.name.startswith("foredraft")]
    assert "500 KeyError at test_request_log.py:15" in record.getMessage()
    assert "SECRET" not in caplog.text + reply.text


def test_a_stream_that_fails_is_logged_even_if_successes_are_not(caplog):
    async def failing(scope, receive, send):
        await send({"status": 200})
        mark_failed(scope)

    scope = {"type": "http", "path": "/", "method": "POST"}
    asyncio.run(RequestLog(failing, None, False)(scope, None, lambda _: asyncio.sleep(0)))
    assert [each.levelname for each in caplog.records if each.name.startswith("fore")] == ["ERROR"]


@pytest.mark.parametrize(("status", "code"), [(400, "invalid_prompt"), (500, "server_error")])
def test_a_failed_response_says_whose_fault_it_is(status, code):
    async def chunks():
        yield ApiError(status, "why").body

    async def events():
        return [
            each async for each in ResponseEvents(ResponsesBody(input="a"), "m").events(chunks())
        ]

    assert asyncio.run(events())[-1]["response"]["error"] == {"code": code, "message": "why"}
