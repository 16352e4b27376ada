"""Runs batches. A method makes a `Call`, and then asks for one of three things:

- `measure`: the metric under many variants of edits;
- `Passes`: any function of whole forward and backward passes over each batch;
- `train`: many small steps on `Minibatches`.

The first two become jobs for `runner.run_jobs`, which gives them checkpoints and executors.
"""
