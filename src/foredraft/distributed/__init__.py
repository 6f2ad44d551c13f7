"""Process groups and the device mesh, for runs under torchrun.

`world.py` joins the ranks, `parallel_dims.py` lays them out on a device mesh, `group.py` has the
collectives, and `sharding.py` gathers and shards FSDP2's tensors. A single process is a group of
one, so callers need no second code path.

Each parallelism lives beside what it splits:

- Tensor and sequence parallelism of the target: `targets/native/tensor_parallel.py` shards the
  layers. While decoding, `targets/tensor_parallel_driver.py` sends each call to the other shards.
- Data parallelism in decoding: `engine/data_parallel.py` spreads requests over copies of the
  target. `engine/driver.py` makes rank 0 run the user's code while the other ranks serve it.
- Data parallelism in data generation: `datagen/tasks.py` gives each copy its own records.
- Data parallelism in training: `train/loader.py` divides each batch, and `train/learner.py` wraps
  the drafter in DDP or FSDP2.
- Context parallelism in training: `nn/batch.py` gives each rank a slice of the tokens, and
  `nn/attention/unrolled.py` gathers their keys and values.
"""
