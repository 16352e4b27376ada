"""Machinery over torch and transformers that knows nothing of sites.

Start with `changes.py`. Every hook, replaced method and altered setting goes through a `Changes`,
which undoes it when the call ends, so the user gets the model back as it was. `torch_modes.py` does
the same for the gradient mode. `tensors.py` has the small helpers that the whole package uses. The
other files fall into six groups:

- Ways to tensors that a forward hook cannot reach: `attention`, `experts`, `operations` and
  `kernel_calls`.
- Precision. `float32` runs a half-precision model in float32 without copying it, on top of
  `products`. `torch_precision` turns TF32 off. `difference_form`, `row_table` and `weight_copies`
  are shortcuts for the products of a sweep.
- Quantisation. `quantised` recognises the layers, `dequantised` computes in their place, and
  `stand_in_search` confirms that the two agree. `quantised_formats`, `compressed` and `repacked`
  know the formats.
- `sharding`, which runs a model that is split between processes.
- Guards against wrong numbers: `kernels`, `lost_writes`, `finite_differences` and `deferred`.
- Digests of the weights: `weights_digest` within a process, and `weights_identity` for saved files.
"""
