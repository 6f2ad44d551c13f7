import asyncio

import httpx

from foredraft.serve.request_log import RequestLog
from foredraft.serve.responses import json_response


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
    assert "500 KeyError at test_request_log.py:11" in record.getMessage()
    assert "SECRET" not in caplog.text + reply.text
