"""A hybrid's speed on the CPU, with random bf16 weights of Qwen3.5-0.8B's shape.

`decode` gives the share of the memory's bandwidth at which plain decoding reads the weights, and
the cost of a pass with four draft tokens. `collect` gives the tokens that it stores in a second,
without loading. To compare that with another version, run it with PYTHONPATH set to that one's src.
The model is written to FOLDER if it is not there yet.
"""

import argparse
import json
import random
import statistics
import string
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

import foredraft
from foredraft.targets.source import TargetSource

SHAPE = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}
CONTEXT = 150
PROMPT_TOKENS = 64
NUM_DRAFT_TOKENS = 4
ROUNDS = 9
STEPS_PER_ROUND = 10


def write_model(folder: Path) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    import tiny

    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5_text", **SHAPE)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)


@torch.inference_mode()
def measure_decoding(folder: Path) -> None:
    # Here, since `collect` must also run on a version that lacks these.
    from step_profile import Machine, seconds_of, sizes

    from foredraft.core.layout import causal_layout
    from foredraft.core.sampling import Sampler
    from foredraft.core.tree import Tree
    from foredraft.engine.core import EngineCore
    from foredraft.engine.kv_cache_manager import KVCacheManager
    from foredraft.engine.request import Request
    from foredraft.targets.source import DeviceConfig

    target = TargetSource(folder, DeviceConfig(device="cpu", tier="dense")).load()
    weight_bytes, _ = sizes(target._decoder)
    machine = Machine()
    kv_manager = KVCacheManager(target)
    core = EngineCore.without_drafter(target, batch_size=1, kv_manager=kv_manager)
    core.add_request(Request([5] * CONTEXT, 10_000, Sampler(), frozenset()))
    core.step()
    slot = kv_manager.allocate_slot()
    target.forward([5] * CONTEXT, causal_layout(slot, 0, CONTEXT), ())
    length = CONTEXT

    def verify(num_tokens: int) -> None:
        """A pass with its head and its commit. It accepts all, which leaves the most to replay."""
        nonlocal length
        chain = Tree([5] * num_tokens, list(range(-1, num_tokens - 1)))
        final = target.forward(chain.tokens, chain.layout(slot, length), ()).final
        target.kernels.argmax(target.logits(final))
        target.commit([(slot, length, range(num_tokens))])
        length += num_tokens

    contestants = (core.step, lambda: verify(1), lambda: verify(1 + NUM_DRAFT_TOKENS))
    shares, ratios = [], []
    for _ in range(ROUNDS):
        bandwidth, _, _ = machine.rates()
        seconds = [[seconds_of(work) for work in contestants] for _ in range(STEPS_PER_ROUND)]
        step, plain, drafted = map(statistics.median, zip(*seconds, strict=True))
        shares.append(weight_bytes / step / bandwidth)
        ratios.append(drafted / plain)
        print(
            f"bandwidth {bandwidth / 1e9:.1f} GB/s; plain step {1000 * step:.1f} ms "
            f"({shares[-1]:.0%}); pass {1000 * plain:.1f} ms, and {1000 * drafted:.1f} with drafts"
        )
    print(
        f"Plain decoding reads {weight_bytes / 1e9:.2f} GB of weights at "
        f"{statistics.median(shares):.0%} of the bandwidth. A pass with {NUM_DRAFT_TOKENS} draft "
        f"tokens costs {statistics.median(ratios):.2f} times a plain one."
    )


def measure_collect(folder: Path, num_rows: int) -> None:
    load = TargetSource.load
    start = 0.0

    def load_and_start_the_clock(*arguments, **keywords):
        nonlocal start
        target = load(*arguments, **keywords)
        start = time.perf_counter()
        return target

    rng = random.Random(0)
    prompts = ["".join(rng.choices(string.ascii_letters, k=PROMPT_TOKENS)) for _ in range(num_rows)]
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "prompts.jsonl")
        data.write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
        with mock.patch.object(TargetSource, "load", load_and_start_the_clock):
            result = foredraft.collect_features(
                folder, Path(scratch, "out"), data=data, device="cpu"
            )
        seconds = time.perf_counter() - start
    print(
        f"{Path(foredraft.__file__).parent}: {result.tokens} tokens of {result.conversations} "
        f"conversations in {seconds:.1f} s, {result.tokens / seconds:.1f} a second"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["decode", "collect"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=24, help="prompts to collect")
    args = parser.parse_args()
    if not (args.folder / "config.json").exists():
        write_model(args.folder)
    if args.what == "decode":
        measure_decoding(args.folder)
    else:
        measure_collect(args.folder, args.rows)


if __name__ == "__main__":
    main()
