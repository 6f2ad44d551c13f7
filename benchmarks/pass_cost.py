"""Milliseconds for one target pass with its head, by the number of rows."""

import argparse
import statistics
import time

import torch

from foredraft.core.layout import causal_layout
from foredraft.targets.source import DeviceConfig, TargetSource

ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 48)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--context", type=int, default=150)
    parser.add_argument("--kernels", default="auto")
    args = parser.parse_args()

    target = TargetSource(args.target, DeviceConfig(kernels=args.kernels)).load()
    target.forward([0] * args.context, causal_layout(0, 0, args.context), ())
    times: dict[int, list[float]] = {rows: [] for rows in ROWS}
    for _ in range(21):
        for rows in ROWS:
            start = time.perf_counter()
            features = target.forward([0] * rows, causal_layout(0, args.context, rows), ())
            target.kernels.argmax(target.logits(features.final))
            times[rows].append(1000 * (time.perf_counter() - start))
    for rows in ROWS:
        print(f"{rows:3} rows  {statistics.median(times[rows]):6.1f} ms")


if __name__ == "__main__":
    main()
