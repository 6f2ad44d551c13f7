"""Turning tokens into text as they arrive, and finding stop strings in it."""

from collections.abc import Callable, Sequence

_CONTEXT = 4  # tokens decoded again, because a token's text can depend on those before it


class TextStream:
    def __init__(
        self, decode: Callable[[Sequence[int]], str], stops: Sequence[str], special: bool = False
    ) -> None:
        self.special = special  # whether `decode` keeps special tokens
        self.text = ""  # up to the stop string, once one is found
        self.ends: list[int] = []  # how much of the text each token had settled
        self._decode, self.stops = decode, stops
        self._window: list[int] = []  # some tokens that are in `text`, then those that are not
        self._known = 0  # characters of the window's text that are in `text`
        self._taken = 0
        self._closed = False

    def push(self, token: int) -> bool:
        """Add a token, and say whether it completes a stop string."""
        self._window.append(token)
        decoded = self._decode(self._window)
        whole = decoded.rstrip("\ufffd")  # the rest of a split character may follow
        self._append(whole)
        self.ends.append(len(self.text))
        if whole == decoded and len(self._window) > 2 * _CONTEXT:
            # A cut through a character, or one that leaves no text, would change what follows.
            tail = self._decode(self._window[-_CONTEXT:])
            if tail and not tail.startswith("\ufffd"):
                self._window, self._known = self._window[-_CONTEXT:], len(tail)
        return self._closed

    def close(self) -> None:
        if not self._closed:
            self._append(self._decode(self._window))
        self._closed = True

    def take(self) -> str:
        """The text since the last call, less any ending that may yet grow into a stop string."""
        end = len(self.text)
        if not self._closed:
            starts = (stop[:size] for stop in self.stops for size in range(1, len(stop)))
            end -= max((len(start) for start in starts if self.text.endswith(start)), default=0)
        piece, self._taken = self.text[self._taken : end], end
        return piece

    def _append(self, decoded: str) -> None:
        before = len(self.text)
        self.text += decoded[self._known :]
        self._known = max(self._known, len(decoded))
        found = (self.text.find(stop, max(0, before + 1 - len(stop))) for stop in self.stops)
        if places := [place for place in found if place >= 0]:
            self.text, self._closed = self.text[: min(places)], True
