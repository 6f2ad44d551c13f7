"""A server that speaks vLLM's hidden-state protocol, and answers chats, over transformers."""

import fcntl
import itertools
import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.no_grad()
def planes_of(model, tokens, aux_layers):
    """[T, taps + 1, H], the last before the final norm."""
    raw = []
    with model.model.norm.register_forward_pre_hook(lambda _, given: raw.append(given[0])):
        states = model.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.stack([*(states[tap][0] for tap in aux_layers), raw[0][0]], dim=1)


@contextmanager
def serving(folder, aux_layers, storage):
    """`fault(number, tensors)` may change a request's tensors, or return an HTTP status."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, one_at_a_time = AutoTokenizer.from_pretrained(folder), threading.Lock()
    state, numbers = SimpleNamespace(fault=lambda *_: None, asked=[]), itertools.count()
    storage.mkdir(exist_ok=True)

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def reply(self, status, body):
            with suppress(OSError):
                self.send_response(status)
                self.send_header("Content-Length", str(len(data := json.dumps(body).encode())))
                self.end_headers()
                self.wfile.write(data)

        def do_GET(self):
            self.reply(200, {"data": [{"id": "served-name"}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            assert body["model"] == "served-name"
            state.asked.append(body)
            with one_at_a_time:
                tokens = body.get("prompt") or tokenizer.apply_chat_template(
                    body["messages"], add_generation_prompt=True, return_dict=False
                )
                choice = self.answer(tokens, body) if body["max_tokens"] > 1 else {"text": ""}
                tensors = {"hidden_states": planes_of(model, tokens, aux_layers)}
            tensors["token_ids"], number = torch.tensor(tokens), next(numbers)
            if status := state.fault(number, tensors):
                return self.reply(status, {"error": "planted"})
            path = storage / f"{number}.safetensors"
            with open(f"{path}.lock", "w") as lock:  # the reply leaves before the file is whole
                fcntl.flock(lock, fcntl.LOCK_EX)
                path.write_bytes(b"half")
                where = {"hidden_states_path": str(path)}
                self.reply(200, {"choices": [choice], "kv_transfer_params": where})
                time.sleep(0.01)
                return save_file({k: t.contiguous() for k, t in tensors.items()}, path)

        def answer(self, tokens, body):
            torch.manual_seed(body["seed"])
            options = {"max_new_tokens": body["max_tokens"], "do_sample": body["temperature"] > 0}
            new = model.generate(torch.tensor([tokens]), pad_token_id=0, **options)[
                0, len(tokens) :
            ]
            text = tokenizer.decode(new, skip_special_tokens=True).replace("\ufffd", "?")
            reason = "length" if len(new) == body["max_tokens"] else "stop"
            return {"text": text, "message": {"content": text}, "finish_reason": reason}

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.socket.listen(256)
    state.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield state
    finally:
        server.shutdown()
        server.server_close()
