"""Finding a drafter that was trained in the chat template's other thinking mode.

No file can mend that: the drafter has to be served as it was trained.
"""

import itertools
from collections.abc import Sequence

from foredraft.data.readers.examples import Example
from foredraft.doctor.evidence import Evidence, Score
from foredraft.doctor.report import Finding, finding
from foredraft.engine.config import DecodingConfig
from foredraft.engine.setup import Setup
from foredraft.methods.checkpoint.drafter_checkpoint import DrafterCheckpoint

_SWITCHES = ("enable_thinking", "thinking")  # the keywords that templates read
# Another mode is reported if the draft tokens accepted per pass rise by both of these.
_MIN_RATIO = 1.25
_MIN_GAIN = 0.1


def thinking_mode_finding(
    checkpoint: DrafterCheckpoint,
    *,
    setup: Setup,
    examples: Sequence[Example],
    decoding: DecodingConfig,
    evidence: Evidence,
    score: Score,
) -> Finding | None:
    """A finding, if the drafter does clearly better in a mode other than that of `decoding`.

    `evidence` was captured with `decoding`, and `score` is the checkpoint's on it.
    """
    if not setup.chat.has_template:
        return None
    # Each mode is known by its first prompt, so a switch that the template ignores is skipped.
    tried_prompts = [setup.requests(examples[:1], decoding)[0].tokens]
    for switch, value in itertools.product(_SWITCHES, (True, False)):
        template_kwargs = decoding.chat_template_kwargs | {switch: value}
        other_decoding = decoding.model_copy(update={"chat_template_kwargs": template_kwargs})
        requests = setup.requests(examples, other_decoding)
        first_prompt = list(requests[0].tokens)  # a copy, since decoding appends to the request's
        if first_prompt in tried_prompts:
            continue
        tried_prompts.append(first_prompt)

        other = Evidence.capture(evidence.target, requests, checkpoint.aux_layers)
        if len(other.samples) >= 2 and _does_better_on(checkpoint, other, than=evidence):
            message = (
                f"its acceptance length is {other.score(checkpoint).acceptance_length:.2f} with "
                f"{switch} {str(value).lower()}, against {score.acceptance_length:.2f} here; "
                "serve it in that mode, or train it on this one"
            )
            return finding(switch, message, repairable=False)
    return None


def _does_better_on(checkpoint: DrafterCheckpoint, other: Evidence, *, than: Evidence) -> bool:
    """Whether it accepts clearly more draft tokens on `other`, in both halves of the prompts."""
    for other_half, own_half in zip(other.halves(), than.halves(), strict=True):
        other_accepted = other_half.score(checkpoint).acceptance_length - 1
        own_accepted = own_half.score(checkpoint).acceptance_length - 1
        if other_accepted <= max(_MIN_RATIO * own_accepted, own_accepted + _MIN_GAIN):
            return False
    return True
