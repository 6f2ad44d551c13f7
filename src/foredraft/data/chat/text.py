"""Incremental detokenization, with stop strings."""

from collections.abc import Callable, Iterable, Sequence

# A token's text can depend on the tokens before it, so this many are decoded again with it.
_CONTEXT_TOKENS = 4
_REPLACEMENT = "\ufffd"  # what a decoder gives for bytes that are not a whole character


class TextStream:
    """Turns one request's tokens into text as they arrive, and ends it at a stop string.

    `tokenizers.decoders.DecodeStream` cannot do this job. With byte fallback, as in Llama 2 and
    Gemma, it raises "Invalid prefix" when an invalid byte follows other byte tokens, which a
    sampled answer may do. It also cannot flush an unfinished character, and takes only Rust
    tokenizers.
    """

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        stops: Sequence[str],
        kept: frozenset[int] = frozenset(),
    ) -> None:
        self.stops = stops
        self.kept = kept  # the special tokens that `decode` keeps
        self.text = ""  # up to the stop string, once one is found
        self.ends: list[int] = []  # for each token, the length of `text` after it
        self._decode = decode
        self._window: list[int] = []  # some tokens that are in `text`, then those that are not
        self._window_chars = 0  # characters of the window's text that are in `text`
        self._taken_chars = 0
        self._closed = False

    def push(self, token: int, may_stop: bool = True) -> bool:
        """Add a token, and say whether it completes a stop string."""
        self._window.append(token)
        decoded = self._decode(self._window)
        complete = decoded.rstrip(_REPLACEMENT)  # the rest of a split character may follow
        self._append(complete, may_stop)
        self.ends.append(len(self.text))
        if complete == decoded and len(self._window) > 2 * _CONTEXT_TOKENS:
            self._shorten_window()
        return self._closed

    def close(self) -> None:
        """End the stream. An unfinished character is added as it decodes."""
        if not self._closed:
            self._append(self._decode(self._window), may_stop=True)
        self._closed = True

    def take(self) -> str:
        """The text since the last call, less any ending that may yet grow into a stop string."""
        end = len(self.text)
        if not self._closed:
            end -= unfinished_length(self.text, self.stops)
        piece = self.text[self._taken_chars : end]
        self._taken_chars = end
        return piece

    def _shorten_window(self) -> None:
        context = self._window[-_CONTEXT_TOKENS:]
        decoded = self._decode(context)
        # A cut through a character, or one that leaves no text, would change what follows.
        if decoded and not decoded.startswith(_REPLACEMENT):
            self._window = context
            self._window_chars = len(decoded)

    def _append(self, window_text: str, may_stop: bool) -> None:
        """Add what is new in the window's text, and cut at the first stop string that it ends."""
        old_length = len(self.text)
        self.text += window_text[self._window_chars :]
        self._window_chars = max(self._window_chars, len(window_text))
        found = (self.text.find(stop, max(0, old_length + 1 - len(stop))) for stop in self.stops)
        starts = [start for start in found if start >= 0]
        if starts and may_stop:
            self.text = self.text[: min(starts)]
            self._closed = True


def unfinished_length(text: str, markers: Iterable[str]) -> int:
    """The length of the text's longest ending that more text could make into one of the markers."""
    longest = 0
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) + 1 - len(marker)))
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest
