"""The engine runs the model in batches, so that no method has to write a batch loop.

A method starts a `Call` (`call.py`), which holds the model, the running options (`options.py`) and
the precision (`precision.py`). It then asks for one of three things:

- the metric under many variants of edits, as in activation patching: `measure`, in `sweeps/`;
- any function of whole forward and backward passes: `Passes`, in `passes/`;
- many small steps of an optimiser: `train`, in `training/`.

The first two become jobs (`jobs/`), and a job is what gets a progress bar, a checkpoint
(`checkpoints/`) and an executor. Its examples are cut into batches (`batch.py`) that fit the memory
budget (`budget.py`). A sweep's variants are run by the plain runner (`plain.py`), with one forward
pass each, or by a fast one (`fast/`), which skips all that an edit cannot change.

Three things may surprise a reader who is used to running hooks in a loop:

- Examples do not run in their order. They are batched by length, perhaps on several workers, and a
  batch that runs out of memory is halved and run again. So every record names its examples, and a
  method's function must have no effect but what it returns.
- The model is the user's, and is only *borrowed*. Inside `call.borrowed()` it is in eval mode and
  in the call's precision, and afterwards it is as it was. Most of the engine needs to be inside.
- No fast runner is trusted. Each is first compared with the plain one, on the model at hand
  (`sweeps/self_check.py`).

On a distributed model every rank makes the same call, and `lockstep.py` first confirms that.

Start reading at `measure`, in `sweeps/measure.py`.
"""
