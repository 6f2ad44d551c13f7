"""Where a hybrid model keeps its recurrent state during a prefill, for the prefix cache.

A KV cache can be shared up to any token, but a state only where it was kept, and one state is as
large as the keys and values of hundreds of tokens. So a request keeps a few, where another prompt
is likeliest to branch off.
"""

from collections.abc import Iterable

_MIN_TOKENS_SAVED = 16  # by a checkpoint, over the one before it
# A chat's next prompt has this one but for its end, if the template drops an answer's reasoning.
_TOKENS_BEFORE_PROMPT_END = 8


def choose_checkpoints(start: int, prompt_length: int, branch_points: Iterable[int]) -> list[int]:
    """The lengths to keep, ascending, for a prefill that begins after `start` cached tokens.

    `branch_points` are the lengths that its prompt could share with each other request. The
    shortest is usually a system prompt, and the longest a document with several questions.
    """
    ahead = [length for length in branch_points if length >= start + _MIN_TOKENS_SAVED]
    candidates = [min(ahead), max(ahead)] if ahead else []
    candidates.append(prompt_length - _TOKENS_BEFORE_PROMPT_END)
    lengths = [start]
    for length in sorted(candidates):
        if length >= lengths[-1] + _MIN_TOKENS_SAVED:
            lengths.append(length)
    return lengths[1:]
