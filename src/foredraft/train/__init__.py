"""Training a drafter on its target's hidden states.

`run.py` has the whole run, from the options to the saved drafter. In order:

- `config.py` sorts the options, and `plan.py` checks them against the target. `sources/` decides
  where the data comes from, and `drafter.py` which drafter is trained.
- `resume.py` decides whether work in the output folder (`folder.py`) can be continued.
- `trainer.py` is the training loop. It takes batches from `loader.py`, and `learner.py` does each
  optimiser step.
"""
