"""What the scripts that run in an engine's own environment share. It imports nothing of ours.

A script imports its engine once, and then reads the folders of cases from its standard input. A
case has `command`, which export printed, and `inputs.pt`. The script adds `result.pt` or `error`.
"""

import os
import shlex
import sys
import traceback
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import torch

# Left alone, the engines look up an outside address to learn their own, and report their use.
os.environ |= {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
# The engines log to the standard output, so replies go to a copy of it.
_replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


class _Absent(type):
    """A name in a package that is not installed. It can be imported and subclassed, but not run."""

    def __getattr__(cls, name):
        return _absent(cls.__name__, name)

    def __call__(cls, *_, **__):
        raise ImportError(f"{cls.__name__} is not installed")


def _absent(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Absent(f"{owner}.{name}", (), {})


class _LeftOut:
    """An importer for packages that an engine imports, and that a drafter on a CPU never calls."""

    def __init__(self, *packages):
        self.packages = packages

    def find_spec(self, name, *_):
        is_left_out = name.partition(".")[0] in self.packages
        return ModuleSpec(name, self, is_package=True) if is_left_out else None

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = lambda name: _absent(module.__name__, name)


def leave_out(*packages):
    """Let those be imported without being installed. transformers still finds them missing."""
    from transformers.utils import is_torchvision_available

    assert not is_torchvision_available()  # it remembers the answer
    sys.meta_path.append(_LeftOut(*packages))


def serve(run_case):
    """`run_case` takes the command's words, the inputs and the folder, and gives the result."""
    for line in sys.stdin:
        # The engines keep their settings in globals, so each case gets a process of its own.
        if (child := os.fork()) == 0:
            _run(run_case, Path(line.strip()))
            os._exit(0)
        os.waitpid(child, 0)
        print("done", file=_replies, flush=True)


@torch.no_grad()
def _run(run_case, folder):
    try:
        words = shlex.split((folder / "command").read_text())
        result = run_case(words, torch.load(folder / "inputs.pt"), folder)
        torch.save(result, folder / "result.pt")
    except BaseException:  # a parser exits
        (folder / "error").write_text(traceback.format_exc())


class PlainAttention:
    """Stands for one layer's attention kernel and KV cache, which need a GPU.

    `window` counts the query's own position.
    """

    def __init__(self, head_dim, scale, causal=True, window=None):
        self.head_dim, self.scale, self.causal, self.window = head_dim, scale, causal, window
        self.keys, self.values = [], []

    def store(self, keys, values):
        self.keys.append(self._by_head(keys).clone())
        self.values.append(self._by_head(values).clone())

    def __call__(self, queries, keys, values, *_, **__):
        self.store(keys, values)
        queries = self._by_head(queries)
        keys, values = torch.cat(self.keys, 1), torch.cat(self.values, 1)
        positions = torch.arange(keys.shape[1])
        behind = positions[-queries.shape[1] :, None] - positions
        visible = behind >= 0 if self.causal else torch.ones_like(behind, dtype=torch.bool)
        if self.window:
            visible &= behind.abs() < self.window
        attended = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=self.scale, enable_gqa=True
        )
        return attended.transpose(0, 1).flatten(1)

    def _by_head(self, rows):
        return rows.reshape(len(rows), -1, self.head_dim).transpose(0, 1)


def chain(step, inputs):
    """EAGLE-3's logits for the text, and then for draft tokens that are fed its own states.

    `step` takes tokens, positions and hidden states, and gives logits and the states to feed back.
    """
    length = len(inputs["tokens"])
    logits, states = step(inputs["tokens"], torch.arange(length), inputs["aux_states"])
    rows = [logits[-1]]
    for depth, token in enumerate(inputs["draft_tokens"]):
        logits, states = step(token[None], torch.tensor([length + depth]), states[-1:])
        rows.append(logits[-1])
    return torch.stack(rows)


def block(inputs, mask_token, size):
    """The tokens and positions of the DFlash block that follows the text."""
    tokens = torch.tensor([inputs["tokens"][-1], *[mask_token] * (size - 1)])
    return tokens, len(inputs["tokens"]) + torch.arange(size)


def selected(score, tokens, unary, states, inputs, vocabulary):
    """DFlash 2's logits along the text. `tokens` and `unary` are each depth's candidates.

    `score` takes those of one depth, its state and the previous token, as a lattice of one step.
    """
    previous = [inputs["tokens"][-1], *inputs["draft_tokens"]]
    logits = torch.full((len(previous), vocabulary), -torch.inf)
    for depth, token in enumerate(previous):
        step = [each[None, depth : depth + 1] for each in (tokens, unary, states)]
        logits[depth, tokens[depth].long()] = score(*step, token[None])[0, 0, 0]
    return logits
