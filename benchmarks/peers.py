"""The same patching loop in TransformerLens, nnsight and hand-written hooks.

Each returns a function from a cell `(layer, index)` to the mean logit difference.
"""

import torch

from benchmarks.common import ids_of, logit_diff_of

_PATHS = {"gpt2": ("transformer.h", "attn.c_proj"), "llama": ("model.layers", "self_attn.o_proj")}


def _module_path(model, kind, layer):
    blocks, projection = _PATHS[model.hf.config.model_type]
    return f"{blocks}.{layer}" + (f".{projection}" if kind == "head" else "")


def _selection(model, kind, index):
    width = model.d_model // model.n_heads
    return (
        (..., slice(index * width, (index + 1) * width)) if kind == "head" else (slice(None), index)
    )


def _inputs(model, pairs):
    (clean, last), (corrupt, _) = ids_of(model, pairs.clean), ids_of(model, pairs.corrupt)
    return clean, corrupt, (torch.arange(len(last)), last), logit_diff_of(model, pairs)


def _clean_inputs(model, kind, clean):
    kept = {}
    for layer in range(model.n_layers):
        module = model.hf.get_submodule(_module_path(model, kind, layer))
        kept[layer] = module.register_forward_pre_hook(
            lambda _, args, layer=layer: (kept[layer].remove(), kept.update({layer: args[0]}))[1]
        )
    model.hf.base_model(clean)
    return kept


def transformer_lens(model, bridge, pairs, kind):
    clean, corrupt, last, metric = _inputs(model, pairs)
    name = "attn.hook_z" if kind == "head" else "hook_resid_pre"
    _, cache = bridge.run_with_cache(clean)

    def cell(layer, index):
        at = (slice(None),) * (2 if kind == "head" else 1) + (index,)

        def patch(value, hook):
            value = value.clone()
            value[at] = cache[f"blocks.{layer}.{name}"][at]
            return value

        logits = bridge.run_with_hooks(corrupt, fwd_hooks=[(f"blocks.{layer}.{name}", patch)])
        return float(metric(logits[last]))

    return cell


def transformer_lens_sweep(model, bridge, pairs, kind):
    """Its own sweep functions, whole."""
    from transformer_lens import patching

    clean, corrupt, last, metric = _inputs(model, pairs)
    sweep = (
        patching.get_act_patch_attn_head_out_all_pos
        if kind == "head"
        else patching.get_act_patch_resid_pre
    )
    return sweep(bridge, corrupt, bridge.run_with_cache(clean)[1], lambda out: metric(out[last]))


def hooks(model, pairs, kind):
    """A careful loop: no key/value cache, and logits for the last row only."""
    clean, corrupt, last, metric = _inputs(model, pairs)
    kept = _clean_inputs(model, kind, clean)

    def cell(layer, index):
        at = _selection(model, kind, index)

        def patch(module, args):
            value = args[0].clone()
            value[at] = kept[layer][at]
            return (value, *args[1:])

        with model.hf.get_submodule(_module_path(model, kind, layer)).register_forward_pre_hook(
            patch
        ):
            stream = model.hf.base_model(corrupt, use_cache=False).last_hidden_state
        return float(metric(model.hf.lm_head(stream[last])))

    return cell


def nnsight(model, pairs, kind):
    from nnsight import NNsight

    clean, corrupt, last, metric = _inputs(model, pairs)
    kept, traced = _clean_inputs(model, kind, clean), NNsight(model.hf)

    def cell(layer, index):
        at, module = _selection(model, kind, index), traced.get(_module_path(model, kind, layer))
        with traced.trace(corrupt):
            value = module.input.clone()
            value[at] = kept[layer][at]
            module.input = value
            logits = traced.lm_head.output.save()
        return float(metric(logits[last]))

    return cell
