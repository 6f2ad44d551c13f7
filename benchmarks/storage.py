"""What 8-bit feature storage costs: drafters trained alike on each kind, then decoded with."""

import argparse
from pathlib import Path

import foredraft
from foredraft.data.readers.prompts import read_prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--data", required=True, help="training prompts")
    parser.add_argument("--prompts", required=True, help="evaluation prompts")
    parser.add_argument("--out", type=Path, required=True, help="keeps features and drafters")
    args = parser.parse_args()

    rows = [row.prompt for row in read_prompts(args.prompts, 24)]
    for storage in ("bfloat16", "int8"):
        stored = foredraft.collect_features(
            args.target, args.out / storage, data=args.data, limit=200, storage=storage
        )
        drafter = args.out / f"{storage}-drafter"
        trained = foredraft.train_drafter(args.target, drafter, data=stored.folder, steps=250)
        chain = {"depth": 3, "width": 1, "suffix": False, "batch_size": 8}
        done = foredraft.Engine.load(args.target, drafter).generate_batch(rows, **chain)
        decoded = sum(len(c.token_ids) - 1 for c in done) / sum(c.target_passes for c in done)
        print(
            f"{storage}: {stored.tokens} tokens in {stored.bytes / 1e6:.0f} MB; acceptance length "
            f"{trained.acceptance_length:.3f} held out, {decoded:.3f} on the evaluation prompts"
        )


if __name__ == "__main__":
    main()
