"""A process that compiles a grammar first, to learn whether that is safe.

A few kilobytes of grammar can overflow llguidance's stack, which ends the process, or keep it busy
for minutes, which nothing can interrupt. This file is also that process's program. It is run by
its path and imports nothing of ours, so that it starts in a tenth of a second.
"""

import faulthandler
import json
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

MAX_SECONDS = 2
_STACK_BYTES = 1 << 21  # a quarter of a thread's usual, so what passes here has room to spare


class Trial:
    """The parent's end of one such process. Use it from one thread at a time."""

    def __init__(self, special_tokens: Mapping[str, int], vocabulary: int) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # so that Ctrl-C leaves it to serve the requests under way
        )
        self.is_ready = self.ask([special_tokens, vocabulary]) is not None

    def ask(self, message: Any) -> dict[str, str] | None:
        """For llguidance's list of grammars: the whole as "grammar", or else an "error".

        None means that the process has ended.
        """
        assert self._process.stdin and self._process.stdout
        with suppress(OSError):
            print(json.dumps(message), file=self._process.stdin, flush=True)
            if line := self._process.stdout.readline():
                return dict(json.loads(line))
        return None

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


class _ByteTokenizer:
    """The model's special tokens at their ids, and a token for each byte after all the ids."""

    bos_token_id = None

    def __init__(self, special_tokens: Mapping[str, int], vocabulary: int) -> None:
        self.tokens = [b""] * vocabulary + [bytes([byte]) for byte in range(256)] + [b"<end>"]
        for spelling, token in special_tokens.items():
            self.tokens[token] = spelling.encode()
        self.eos_token_id = len(self.tokens) - 1
        self.special_token_ids = [*special_tokens.values(), self.eos_token_id]
        self._vocabulary = vocabulary

    def __call__(self, text: bytes) -> list[int]:
        return [self._vocabulary + byte for byte in text]


def _serve() -> None:
    from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
    from llguidance.gbnf_to_lark import any_to_lark

    tokenizer = LLTokenizer(TokenizerWrapper(_ByteTokenizer(*json.loads(input()))), slices=[])
    print("{}", flush=True)
    for line in sys.stdin:
        faulthandler.dump_traceback_later(MAX_SECONDS, exit=True)
        grammars = json.loads(line)
        try:
            for each in grammars:
                each["lark_grammar"] = any_to_lark(each["lark_grammar"])
        except Exception as error:  # the converter raises bare Exceptions
            reply = {"error": f"it is neither Lark with a rule 'start' nor GBNF: {error}"}
        else:
            reply = {"grammar": json.dumps({"grammars": grammars})}
            LLMatcher(tokenizer, reply["grammar"], log_level=0).compute_bitmask()
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    ThreadPoolExecutor().submit(_serve).result()
