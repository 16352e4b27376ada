"""Mixtures of experts and hybrids beside plain hooks: python -m benchmarks.families"""

import torch
import transformers as tf

import causal
from benchmarks.common import ids_of, logit_diff_of, main, seconds

_TEXT = {"vocab_size": 50304, "hidden_size": 768, "num_hidden_layers": 12, "pad_token_id": 0}
_TEXT |= {"intermediate_size": 2688, "num_attention_heads": 12, "num_key_value_heads": 4}
# Random weights, in the published models' proportions.
HYBRIDS = {
    "Qwen3.5": lambda: tf.Qwen3_5TextConfig(
        **_TEXT, head_dim=128, linear_num_key_heads=12, linear_num_value_heads=12
    ),
    "Granite hybrid": lambda: tf.GraniteMoeHybridConfig(
        **_TEXT, layer_types=(["mamba"] * 5 + ["attention"]) * 2, num_local_experts=0,
        shared_intermediate_size=2048, mamba_n_heads=24, mamba_d_state=128,
    ),
    "LFM2": lambda: tf.Lfm2Config(**_TEXT, layer_types=["conv", "conv", "full_attention"] * 4),
}  # fmt: skip
OLMOE = {"hidden_size": 512, "intermediate_size": 256, "num_attention_heads": 4}


def built(config, args):
    torch.manual_seed(0)
    with torch.device(args.device):
        hf = tf.AutoModelForCausalLM.from_config(config, dtype=args.dtype)
    return causal.load(hf.eval(), tokenizer="gpt2")


def passes(model, pairs):
    """One batched pass on `"clean"` or `"corrupt"` with a hook, unembedding only the last token."""
    metric = logit_diff_of(model, pairs)
    ids = {side: ids_of(model, getattr(pairs, side))[0] for side in ("clean", "corrupt")}

    def run(side, hook):
        with hook:
            return float(
                metric(model.hf(ids[side], use_cache=False, logits_to_keep=1).logits[:, 0])
            )

    return run


def row(name, sweep, cell, at, repeats):
    """Hooks are scaled from the cell `at`, since each is a whole pass for them."""
    sweep()
    time, result = seconds(sweep, repeats)
    values = result.edited.mean("example").to_numpy()
    one, value = seconds(cell, 5)
    hooks, difference = one * int(result.edited.notnull().any("example").sum()), value - values[at]
    return {
        "sweep": name, "runner": result.info["runner"], "causal s": time, "hooks s": hooks,
        "ratio": hooks / time, "difference": abs(difference),
    }  # fmt: skip


@torch.no_grad()
def experts(args):
    model, pairs = built(tf.OlmoeConfig(**OLMOE), args), causal.tasks.ioi(8)
    run, module, seen = passes(model, pairs), model.hf.model.layers[8].mlp.experts, []
    run("clean", module.register_forward_pre_hook(lambda _, given: seen.extend(given)))
    rows, chosen, weights = seen
    expert = int(chosen[-1, 0])
    share = module(rows, chosen, weights * (chosen == expert))

    def without(_, given):
        return given[0], given[1], given[2] * (given[1] != expert)

    def patched():
        with module.register_forward_pre_hook(without):
            return run("corrupt", module.register_forward_hook(lambda _, a, out: out + share))

    def ablated():
        return run("clean", module.register_forward_pre_hook(without))

    for verb, cell in ((causal.patch, patched), (causal.ablate, ablated)):

        def sweep(verb=verb):
            return verb(model, pairs, "expert", progress=False)

        yield row(f"{verb.__name__}, layer x expert", sweep, cell, (8, expert), args.repeats)


@torch.no_grad()
def hybrids(args):
    pairs = causal.tasks.ioi(8)
    for name, config in HYBRIDS.items():
        model = built(config(), args)
        run, block, seen = passes(model, pairs), model.hf.model.layers[6], []
        out = next(m for path, m in block.named_modules() if path.endswith("out_proj"))
        run("clean", out.register_forward_hook(lambda _, given, y, s=seen: s.extend([given[0], y])))
        yield from _mixer_sweeps(name, model, pairs, run, out, seen, args.repeats)


def _mixer_sweeps(name, model, pairs, run, out, seen, repeats):
    def token(_, given, output):
        return torch.cat([output[:, :-1], seen[1][:, -1:]], 1)

    def sweep(site, by=None):
        return lambda: causal.patch(model, pairs, site, by=by, progress=False)

    def cell(register, hook):
        return lambda: run("corrupt", register(hook))

    after, before = out.register_forward_hook, out.register_forward_pre_hook
    yield row(
        f"{name}, layer", sweep("attn_out", "layer"), cell(after, lambda *_: seen[1]), 6, repeats
    )
    yield row(f"{name}, layer x position", sweep("attn_out"), cell(after, token), (6, -1), repeats)
    if 6 in model.describe().loc["head", "layers"]:
        site = causal.Site("head", 6, head=0)
        size = model.run(pairs[0], record=site)[site].shape[-1]

        def head(_, given):
            return torch.cat([seen[0][..., :size], given[0][..., size:]], -1)

        yield row(f"{name}, layer x head", sweep("head"), cell(before, head), (6, 0), repeats)


if __name__ == "__main__":
    main(__doc__, experts, hybrids)
