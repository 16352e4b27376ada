"""Runs work that can be cut by example, here or elsewhere, from the start or from a checkpoint.

A `Job` has some steps to do for each example, and yields *records*: dicts of arrays that say which
examples and steps they finish. A record is all that is ever saved or sent, so one from a checkpoint
or a worker is taken just as one that was made here. A `Tally` sees that each step of each example
counts exactly once.

Start with `job.py`, and then `run_jobs` in `runner.py`. `tasks.py` cuts jobs up for other
processes. `executors.py` and `worker_models.py` are needed only with `executor=`, and `replicas.py`
only under `torchrun`.
"""
