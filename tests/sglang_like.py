"""A server that speaks SGLang's protocol for aux hidden states, over transformers."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile
from types import SimpleNamespace

from vllm_like import planes_of


@contextmanager
def serving(model, layer_ids):
    """As SGLang does, it runs only what its prefix cache lacks, and keeps only the last chunk."""
    info = {"aux_hidden_state_capture": "dflash", "return_aux_hidden_state_layer_ids": layer_ids}
    state = SimpleNamespace(info=info, chunk=10**6, cache={})
    one_at_a_time = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def reply(self, body):
            data = json.dumps(body).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def do_GET(self):
            models = {"data": [{"id": "served-name", "owned_by": "sglang"}]}
            self.reply({"/v1/models": models, "/server_info": state.info}[self.path])

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            assert self.path == "/generate" and body["return_hidden_states"] is True
            tokens = body["input_ids"]
            with one_at_a_time:
                salt = body.get("cache_salt")
                pairs = zip(tokens[:-1], state.cache.get(salt, []), strict=False)
                cached = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
                state.cache[salt] = tokens
                planes = planes_of(model, tokens, [layer + 1 for layer in layer_ids])
            rows = planes[cached:, :-1].flatten(1).split(state.chunk)[-1]
            self.reply({"text": "", "meta_info": {"hidden_states": [rows.tolist()]}})

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.socket.listen(256)
    state.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield state
    finally:
        server.shutdown()
        server.server_close()
