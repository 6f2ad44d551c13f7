"""Resident memory added by loading a model and decoding, beside the size of its weights. Linux."""

import argparse
import re
from pathlib import Path

from foredraft import Engine
from foredraft.engine.runner import Runner
from foredraft.engine.setup import EngineConfig, Setup
from foredraft.nn.weights import open_weights


def megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) * 1024 / 1e6


def weight_files(name: str) -> set[Path]:
    if name.endswith(".gguf"):
        return {Path(name)}
    return {tensor.file for tensor in open_weights(name, "model").values()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--drafter", required=True)
    args = parser.parse_args()

    setup = Setup(args.target, args.drafter, EngineConfig(device="cpu"))
    files = weight_files(args.target) | weight_files(args.drafter)
    before = megabytes("VmRSS")
    engine = Engine(Runner(setup))
    engine.generate("Why is the sky blue?")
    print(f"libraries and tokenizer  {before:5.0f} MB")
    print(f"weights on disk          {sum(file.stat().st_size for file in files) / 1e6:5.0f} MB")
    print(f"added, after decoding    {megabytes('VmRSS') - before:5.0f} MB")
    print(f"added, at the peak       {megabytes('VmHWM') - before:5.0f} MB")
    print(f"in all, at the peak      {megabytes('VmHWM'):5.0f} MB")


if __name__ == "__main__":
    main()
