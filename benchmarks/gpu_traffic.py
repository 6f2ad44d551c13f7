"""Counts the launches and the memory traffic of a CUDA graph's step. It needs no GPU.

The real step runs on the meta device at Llama-3.1-8B's shape, in bf16. A launch is a Triton kernel
or a PyTorch op that is no view; inside some of those, such as top-k, CUDA launches several. An op's
bytes are those of its operands and results, with no credit for the GPU's caches. For a kernel that
reads only part of an operand, they are what it reads at the case's lengths.
"""

import argparse
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from gpu_meta import ARCHITECTURES, DTYPE, TREE_16, MetaModels, launches_go_to
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from foredraft.engine.executor.cuda_graph.inputs import SamplingMode
from foredraft.engine.executor.cuda_graph.size_policy import PLAIN
from foredraft.engine.spec.fixed_trees import TreeSize
from foredraft.kernels.operands import BLOCK
from foredraft.nn.layers import LayerShape

aten = torch.ops.aten
NO_LAUNCH = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}
GATHERS = {aten.index, aten.embedding, aten.gather}  # they read only as much as they write
SHORT_CONTEXT = 100


class Case(NamedTuple):
    step: str
    contexts: Sequence[int]  # of each request
    size: TreeSize = PLAIN
    sampling: SamplingMode = "greedy"


def cases() -> Iterator[Case]:
    for name, size in (("plain", PLAIN), ("tree", TREE_16)):
        for batch_size in (1, 32):
            for context in (1024, 8192):
                yield Case(name, [context] * batch_size, size)
        yield Case(f"{name} ragged", [8192] + [SHORT_CONTEXT] * 31, size)
        for sampling in ("sampled", "filtered"):
            for batch_size in (1, 32):
                yield Case(f"{name} {sampling}", [1024] * batch_size, size, sampling)


def tensor_bytes(*values: Any) -> int:
    """Of the tensors among `values`. An expanded dimension counts once."""
    total = 0
    for tensor in tree_leaves(values):
        if isinstance(tensor, Tensor) and tensor.numel():
            sizes = zip(tensor.shape, tensor.stride(), strict=True)
            total += tensor.element_size() * math.prod(size for size, stride in sizes if stride)
    return total


def kernel_bytes(
    name: str, grid: tuple[int, ...], arguments: Mapping[str, Any], contexts: Sequence[int]
) -> int:
    """What a Triton kernel reads and writes, when the requests have these lengths."""

    def all_but(*names: str) -> int:
        return tensor_bytes([value for key, value in arguments.items() if key not in names])

    if name == "attention_kernel":
        return _attention_bytes(grid, arguments, contexts)
    if name == "merge_kernel":  # its reading of the splits is counted with their writing
        return all_but("partial")
    if name == "rotate_and_write_kernel":
        written = tensor_bytes(arguments["qkv"]) - tensor_bytes(arguments["queries"])
        rope = 4 * arguments["ROTARY"] * math.prod(grid)
        return all_but("keys", "values", "rope", "tables") + written + rope
    if name == "commit_kernel":  # as if every node of every path moved
        entry = 2 * arguments["DIM"] * arguments["keys"].element_size()
        return 2 * entry * arguments["path_length"] * math.prod(grid)
    if name == "least_kept_kernel":  # as if every request had both filters
        return all_but() + 2 * arguments["DIGITS"] * tensor_bytes(arguments["logits"])
    if name == "row_winner_kernel":  # it reads one logit for each winner
        return all_but("logits") + tensor_bytes(arguments["winners"])
    return all_but()


def _attention_bytes(
    grid: tuple[int, ...], arguments: Mapping[str, Any], contexts: Sequence[int]
) -> int:
    """For a fixed layout and no window. Each tile of tokens reads its request's keys anew."""
    num_tiles, kv_heads, num_splits = grid
    tiles_per_request = num_tiles // len(contexts)
    entry_bytes = 2 * arguments["DIM"] * arguments["keys"].element_size()
    query_bytes = tensor_bytes(arguments["queries"]) // len(contexts)
    output_bytes = tensor_bytes(arguments["out"]) // len(contexts) // num_splits
    if num_splits > 1:
        output_bytes *= 2  # the merge reads it back
    total = tensor_bytes(arguments["log_sums"]) + kv_heads * tensor_bytes(arguments["branches"])
    total += kv_heads * num_splits * tensor_bytes(arguments["tokens"])
    for context in contexts:
        entries = context + arguments["branch_width"]
        split_keys = max(math.ceil(entries / num_splits), arguments["min_split_keys"])
        split_keys = math.ceil(split_keys / arguments["KEYS"]) * arguments["KEYS"]
        table_bytes = arguments["tables"].element_size() * math.ceil(entries / BLOCK)
        total += tiles_per_request * kv_heads * (entries * entry_bytes + table_bytes)
        total += math.ceil(entries / split_keys) * (query_bytes + output_bytes)
    return total


class Traffic(TorchDispatchMode):
    """The launches and bytes of each kind of op that runs while it is entered."""

    def __init__(self, contexts: Sequence[int]) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self._contexts = contexts

    def launch(self, kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        self.launches[kernel.__name__] += 1
        self.bytes[kernel.__name__] += kernel_bytes(
            kernel.__name__, grid, arguments, self._contexts
        )

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        kind = op.overloadpacket
        if op.is_view or kind in NO_LAUNCH or not tensor_bytes(result):
            return result
        self.launches[kind.__name__] += 1
        if kind in GATHERS:
            self.bytes[kind.__name__] += tensor_bytes(args[1:], result, result)
        else:
            self.bytes[kind.__name__] += tensor_bytes(args, kwargs, result)
        return result


def needed_bytes(models: MetaModels, case: Case) -> int:
    """The weights and the requests' keys and values, once for each pass that needs them."""

    def cache_bytes(layers: int, shape: LayerShape) -> int:
        return sum(case.contexts) * layers * 2 * shape.kv_heads * shape.head_dim * DTYPE.itemsize

    total = models.target_bytes + cache_bytes(models.architecture.layers, models.architecture.shape)
    if case.size.nodes:
        config = models.drafter_config
        pass_bytes = models.drafter_pass_bytes + cache_bytes(config.layers, config.shape)
        total += models.drafter_fc_bytes + case.size.depth * pass_bytes
    return total


def count(models: MetaModels, case: Case) -> Traffic:
    run = models.step(case.contexts, case.size, case.sampling)
    traffic = Traffic(case.contexts)
    # Outside inference mode, an op that is made of others reaches the counter as those.
    with torch.no_grad(), launches_go_to(traffic.launch), traffic:
        run()
    return traffic


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each case")
    parser.add_argument("--by-op", action="store_true", help="add each kind of op's share")
    args = parser.parse_args(argv)
    models = MetaModels(ARCHITECTURES["Llama-3.1-8B"])
    for case in cases():
        traffic = count(models, case)
        moved = traffic.bytes.total()
        needed = needed_bytes(models, case)
        record: dict[str, Any] = {
            "step": case.step,
            "batch": len(case.contexts),
            "context": max(case.contexts),
            "launches": traffic.launches.total(),
            "bytes": moved,
            "needed_bytes": needed,
        }
        if args.by_op:
            by_launches = traffic.launches.most_common()
            record["ops"] = {op: [launches, traffic.bytes[op]] for op, launches in by_launches}
        if args.json:
            print(json.dumps(record))
            continue
        print(
            f"{case.step:15} batch {record['batch']:2}  context {record['context']}: "
            f"{record['launches']} launches, {moved / 1e9:.2f} GB, "
            f"{moved / needed:.3f}x the {needed / 1e9:.2f} needed"
        )
        for op, (launches, op_bytes) in record.get("ops", {}).items():
            print(f"    {op:25} {launches:4} {op_bytes / 1e6:10.1f} MB")


if __name__ == "__main__":
    main()
