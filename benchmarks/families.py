"""A tiny random model of every causal-LM family, decoded under a drafter that is often wrong.

Each must give transformers' own greedy tokens or be refused. With --write, the list in the docs is
replaced. It borrows the tests' tokenizer and scripted drafter.
"""

import argparse
import logging
import re
import sys
import tempfile
import textwrap
import time
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path

import torch
import transformers
from shrink import tiny_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from foredraft import ForedraftError
from foredraft.core.layout import causal_layout
from foredraft.targets.quiet import quiet, summary
from foredraft.targets.source import DeviceConfig, TargetSource
from foredraft.targets.tiers import Tier

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests"))
import tiny  # noqa: E402

PROMPT, COUNT, DEPTH = list(range(20, 41)), 24, 3  # the answer runs past every window
DOCS_WIDTH = 120
# Words of the line that is logged at load, and the outcome that they stand for.
TIERS = {
    f"{Tier.NATIVE.value} tier": "native",
    f"{Tier.HF_PAGED.value} tier": "hf_paged",
    "cropping": "hf_sequential, by cropping",
    "one token a pass": "hf_sequential, one token a pass",
    "copies": "hf_sequential, by copies",
    "whole text": "hf_sequential, with no cache",
}


class LastMessage(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        self.text = record.getMessage()


def try_family(family: str, folder: Path, said: LastMessage) -> tuple[str, str]:
    """The outcome, and a detail."""
    try:
        with quiet():
            model = tiny_model(family)
            model.save_pretrained(folder)
            model = type(model).from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    except Exception as error:
        return "not built", summary(error)
    tiny.byte_tokenizer().save_pretrained(folder)
    tiny.remove_end_tokens(folder)
    text, failure = own_text(model)

    # Step n's chain is wrong from depth n % 4 on, where the true token comes second.
    drafter = tiny.Scripted(text, lambda step, depth: depth >= step % (DEPTH + 1))
    try:
        engine = tiny.engine_with(folder, drafter)
        tier = next(name for words, name in TIERS.items() if words in said.text.split(";")[0])
        if failure:
            return "no reference", failure
        for width in (1, 2) if tier in ("native", "hf_paged") else (1,):
            shape = {"depth": DEPTH, "width": width, "suffix": False}
            result = engine.generate(PROMPT, max_new_tokens=COUNT, **shape)
            if PROMPT + result.token_ids != text:
                return "WRONG", f"{tier}, width {width}"
    except ForedraftError as error:
        return "refused", str(error).partition("since ")[2].rpartition(";")[0] or str(error)
    detail = said.text.partition(f"not {Tier.HF_PAGED.value}, since ")[2]
    return tier, f"{detail} {head_only_fault(folder, engine)}".strip()


def own_text(model) -> tuple[list[int], str | None]:
    """transformers' greedy text, or why it has none. A few families cannot use their cache."""
    ids, settings = torch.tensor([PROMPT]), {"max_new_tokens": COUNT, "do_sample": False}
    for use_cache in (True, False):
        try:
            with quiet(), redirect_stdout(None):
                mask = torch.ones_like(ids)
                out = model.generate(ids, attention_mask=mask, use_cache=use_cache, **settings)
            return out[0].tolist(), None
        except Exception as error:
            failure = summary(error)
    return PROMPT, failure


@torch.inference_mode()
def head_only_fault(folder: Path, engine) -> str:
    target = engine._runner.target
    try:
        head_only = TargetSource(folder, DeviceConfig(device="cpu")).load_embedding_and_head()
    except ForedraftError:
        return "[head-only refused]"
    final = target.forward(PROMPT, causal_layout(0, 0, len(PROMPT)), ()).final
    ours, theirs = head_only.logits(final), target.logits(final)
    return "" if torch.allclose(ours, theirs, atol=1e-4) else "[head-only WRONG]"


def as_markdown(outcomes: dict[str, tuple[str, str]]) -> str:
    groups = defaultdict(list)
    for family, (outcome, detail) in outcomes.items():
        groups[f"refused: {detail}" if outcome == "refused" else outcome].append(family)
    order = [*TIERS.values(), *sorted(groups.keys() - TIERS.values())]
    exact = sum(outcome in TIERS.values() for outcome, _ in outcomes.values())
    items = [list_item(name, groups[name]) for name in order if groups[name]]
    return (
        f"With transformers {transformers.__version__}, {exact} of {len(outcomes)} families "
        f"({exact / len(outcomes):.0%}) decode exactly.\n\n" + "\n".join(items) + "\n"
    )


def list_item(outcome: str, families: list[str]) -> str:
    text = f"- **{outcome}**: {', '.join(families)}"
    return textwrap.fill(text, DOCS_WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()

    torch.set_num_threads(1)
    log, said = logging.getLogger("foredraft"), LastMessage()
    log.setLevel(logging.INFO)
    log.addHandler(said)
    outcomes = {}
    for family in args.families:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcomes[family] = try_family(family, Path(folder), said)
            except Exception as error:
                outcomes[family] = "CRASHED", f"{type(error).__name__}: {summary(error)}"
        seconds = f"{time.perf_counter() - start:.0f}s"
        print(family, seconds, *outcomes[family], sep=" | ", file=sys.stderr, flush=True)
    print(as_markdown(outcomes))
    if args.write:
        page = ROOT / "docs" / "targets.md"
        page.write_text(
            re.sub(r"With transformers .*", as_markdown(outcomes), page.read_text(), flags=re.S)
        )
    sys.exit(any(re.search("WRONG|CRASHED", str(each)) for each in outcomes.values()))


if __name__ == "__main__":
    main()
