"""What `foredraft train` says at its end: the result, how sure it is, and what to do next."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from foredraft.core.files import user_path
from foredraft.core.options import flag
from foredraft.train.run import TrainResult
from foredraft.train.statistics import MIN_ANSWERS_FOR_INTERVAL

_BENCH_PROMPTS = 20
# bench must load the target as training did.
_OF_THE_TARGET = ("adapter", "dtype", "device")
_MORE = {
    "data": "More data would help more than more time on this data",
    "time": "More time would help, even with no more data",
}


def result_lines(result: TrainResult, drafter: str) -> list[str]:
    basis = "" if result.own_answers else " on the data's answers (decoding will differ)"
    count = result.held_out_conversations
    sureness = f"from {count} conversation{'s' * (count != 1)}"
    if result.interval:
        sureness = "95% interval {:.2f} to {:.2f}, ".format(*result.interval) + sureness
    elif count < MIN_ANSWERS_FOR_INTERVAL:  # a run of an earlier release has none either
        sureness += ", with no interval; do not rely on it"
    lines = [
        f"Saved in {drafter} after {result.seconds / 60:.1f} minutes. Held-out acceptance length "
        f"for a chain of {result.depth}{basis}: {result.acceptance_length:.3f} ({sureness})"
    ]
    if result.before is not None:
        lines.append(_before_and_after(result, result.before))
    if result.more_would_help and result.epochs is not None:
        amount = f"{result.epochs:.1f} epochs of {result.answer_tokens:,} answer tokens"
        lines.append(f"{_MORE[result.more_would_help]}: it trained for {amount}.")
    return lines


def _before_and_after(result: TrainResult, before: float) -> str:
    line = f"Before: {before:.3f}. After: {result.acceptance_length:.3f}."
    if result.acceptance_length <= before:
        return f"{line} Training did not improve it."
    if result.gain_interval is None:
        return line
    low, high = result.gain_interval
    doubt = "" if low > 0 else ", so it may be chance"
    return f"{line} The gain's 95% interval is {low:+.2f} to {high:+.2f}{doubt}."


def bench_command(
    result: TrainResult, target: str, drafter: str, options: Mapping[str, Any]
) -> str:
    """It takes the user's held-out prompts, since those that were trained on would flatter."""
    words = ["foredraft", "bench", target, "--drafter", drafter]
    remark = ""
    if result.held_out_prompts:
        words += ["--prompts", str(result.held_out_prompts), "--limit", str(_BENCH_PROMPTS)]
    elif options.get("data") and user_path(options["data"]).is_file():  # its rows have images
        words += ["--prompts", str(options["data"]), "--limit", str(_BENCH_PROMPTS)]
        if options.get("field"):
            words += ["--field", options["field"]]
        remark = "\nIt was trained on most of those rows, so new ones would be a fairer test."
    for name in _OF_THE_TARGET:
        if options.get(name):
            words += [flag(name), str(options[name])]
    if int(options.get("tensor_parallel", 1)) > 1 and not options.get("device"):
        words += ["--device", "all"]  # it did not fit one GPU
    for name in ("chat_template_kwargs", "processor_kwargs"):
        if options.get(name):
            words += [flag(name), json.dumps(options[name])]
    if options.get("trust_remote_code"):
        words.append("--trust-remote-code")
    return shlex.join(words) + remark
