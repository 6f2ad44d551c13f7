"""Plant faults, alone and in pairs, in a healthy EAGLE-3, and see what `doctor` recovers."""

import argparse
import itertools
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import foredraft

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from faults import FAULTS, Fault, rope, tensors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("drafter")
    parser.add_argument("--prompts")
    parser.add_argument("--pairs", type=int, default=8, help="how many to draw")
    parser.add_argument("--only", default="", help="text that a single fault's name must have")
    args = parser.parse_args()

    table = foredraft.DrafterModel.from_pretrained(args.drafter, target=args.target)
    scaled = {"embed_tokens.weight": 24 * table.get_input_embeddings().weight.detach()}
    faults = FAULTS | {"embedding scaled": Fault("embedding", tensors(lambda _: scaled))}
    faults["RoPE base 10,000"] = Fault("rope", rope(rope_theta=1e4))
    pairs = list(itertools.combinations(faults, 2))
    pairs.remove(("aux layers one too low", "aux layers one too high"))
    healthy = None
    for names in [
        (),
        *((name,) for name in faults if args.only in name),
        *random.Random(0).sample(pairs, args.pairs),
    ]:
        with tempfile.TemporaryDirectory() as scratch:
            folder = shutil.copytree(
                args.drafter, Path(scratch) / "d", copy_function=shutil.copyfile
            )
            for name in names:
                faults[name].plant(folder)
            start = time.perf_counter()
            report = foredraft.diagnose(args.target, folder, args.prompts)
        healthy = healthy or report["acceptance_length"]
        shares = (report[key] / healthy for key in ("acceptance_length", "fixed_acceptance_length"))
        print(
            f"{' + '.join(names) or f'healthy ({healthy:.3f})'}:",
            " -> ".join(f"{share:.1%}" for share in shares),
            f"in {time.perf_counter() - start:.0f} s; found",
            [finding["setting"] for finding in report["findings"]],
            flush=True,
        )


if __name__ == "__main__":
    main()
