"""Hand-written Hugging Face hooks on one unpadded sequence. Nothing here imports `causal`."""

from contextlib import ExitStack

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

# Blocks, attention, its output projection, the down projection, and the two branches' ends.
_LLAMA = ("model.layers", "self_attn", "self_attn.o_proj", "mlp.down_proj")
_POST_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")
PATHS = {
    "gpt2": ("transformer.h", "attn", "attn.c_proj", "mlp.c_proj"),
    "gpt_neox": ("gpt_neox.layers", "attention", "attention.dense", "mlp.dense_4h_to_h"),
    "opt": ("model.decoder.layers", "self_attn", "self_attn.out_proj", "fc2"),
    "gemma2": (*_LLAMA, *_POST_NORMS),
    "olmo2": (*_LLAMA, *_POST_NORMS),
}
# The norms before the two branches, and the MLP's activation.
_READERS = {
    "gpt2": ("ln_1", "ln_2", "mlp.act"),
    "gpt_neox": ("input_layernorm", "post_attention_layernorm", "mlp.act"),
    "opt": ("self_attn_layer_norm", "final_layer_norm", "activation_fn"),
    "gemma2": ("input_layernorm", "pre_feedforward_layernorm", "mlp.act_fn"),
    "phi3": ("input_layernorm", "post_attention_layernorm", "mlp.activation_fn"),
    "olmo2": (None, None, "mlp.act_fn"),
}
_LLAMA_READERS = ("input_layernorm", "post_attention_layernorm", "mlp.act_fn")
_inside = {}


def _attention(module, q, k, v, attention_mask, scaling=None, softcap=None, **_):
    def through(kind, tensor):
        return _inside[module](kind, tensor[0].transpose(0, 1)).transpose(0, 1)[None]

    q, k, v = through("q", q), through("k", k), through("v", v)
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scaling is None else scaling)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = through("scores", scores + attention_mask)
    weights = through("pattern", scores.softmax(-1))
    return (weights @ v).transpose(1, 2).contiguous(), weights


AttentionInterface.register("by_hand", _attention)
AttentionMaskInterface.register("by_hand", eager_mask)


def forward(hf, ids, change=None):
    """The logits `[position, vocab]`, and each `(kind, layer)`'s tensor `[position, (head,) unit]`.

    `change(kind, layer, tensor, seen)` may write into the tensor.
    """
    blocks, attention, out, down, *ends = PATHS.get(hf.config.model_type, _LLAMA)
    first_norm, second_norm, activation = _READERS.get(hf.config.model_type, _LLAMA_READERS)
    attn_end, mlp_end = ends or (out, down)
    seen, heads = {}, hf.config.num_attention_heads

    def visit(kind, layer, tensor):
        tensor = tensor.clone()
        if change is not None:
            change(kind, layer, tensor, seen)
        seen[kind, layer] = tensor
        return tensor

    def shaped(kind, layer, tensor):
        rows = (
            tensor.reshape(len(ids), heads, -1) if kind == "head" else tensor.reshape(len(ids), -1)
        )
        rows = visit(kind, layer, rows)
        if kind == "attn_out":
            # Whatever changes the stream here can be made by the branch instead.
            middle = seen["resid_pre", layer] + rows
            rows = rows + (visit("resid_mid", layer, middle) - middle)
        return rows.reshape(tensor.shape)

    def before(module, kind, layer):
        def hook(_, args, named):
            if args:
                return (shaped(kind, layer, args[0]), *args[1:]), named
            return args, named | {"hidden_states": shaped(kind, layer, named["hidden_states"])}

        return module.register_forward_pre_hook(hook, with_kwargs=True)

    def by_head(module, layer):
        def hook(_, args, output):
            mixed = args[0].reshape(len(ids), heads, -1)
            alone = mixed[:, None] * torch.eye(heads)[:, :, None]
            shares = module.forward(alone.flatten(2)) - module.forward(0 * args[0]).view(
                -1, 1, output.shape[-1]
            )
            return output + (visit("head_out", layer, shares) - shares).sum(1)

        return module.register_forward_hook(hook)

    def after(module, kind, layer):
        return module.register_forward_hook(lambda _, a, output: shaped(kind, layer, output))

    with ExitStack() as stack:
        stack.callback(hf.set_attn_implementation, hf.config._attn_implementation)
        hf.set_attn_implementation("by_hand")
        stack.enter_context(after(hf.get_input_embeddings(), "embed", None))
        for layer, block in enumerate(hf.get_submodule(blocks)):
            part = block.get_submodule
            _inside[part(attention)] = lambda kind, tensor, layer=layer: visit(kind, layer, tensor)
            for hook in (
                before(block, "resid_pre", layer),
                after(part(first_norm), "attn_in", layer)
                if first_norm
                else before(part(attention), "attn_in", layer),
                after(part(second_norm), "mlp_in", layer)
                if second_norm
                else before(block.mlp, "mlp_in", layer),
                before(part(activation), "neuron_pre", layer),
                before(part(out), "head", layer),
                by_head(part(out), layer),
                after(part(attn_end), "attn_out", layer),
                before(part(down), "neuron", layer),
                after(part(mlp_end), "mlp_out", layer),
                after(block, "resid_post", layer),
            ):
                stack.enter_context(hook)
        return hf(torch.tensor([list(ids)]), use_cache=False).logits[0], seen


def logprob(hf, prompt, answer, change=None):
    answer = [answer] if isinstance(answer, int) else list(answer)
    logits = forward(hf, [*prompt, *answer[:-1]], change)[0][len(prompt) - 1 :]
    return logits.log_softmax(-1)[range(len(answer)), answer].sum()


@torch.no_grad()
def logit_diff(hf, prompt, answer, foil, change=None):
    return float(logprob(hf, prompt, answer, change) - logprob(hf, prompt, foil, change))


@torch.no_grad()
def patched(hf, prompt, source, answer, foil, *cells):
    """The logit difference with each `(kind, layer, index)` copied from the source's run."""
    total = 0.0
    for sign, tokens in ((1, answer), (-1, foil)):
        tokens = [tokens] if isinstance(tokens, int) else list(tokens)
        values = forward(hf, [*source, *tokens[:-1]])[1]

        def change(kind, layer, tensor, seen, values=values):
            for cell in cells:
                if cell[:2] == (kind, layer):
                    tensor[cell[2]] = values[kind, layer][cell[2]]

        total += sign * float(logprob(hf, prompt, tokens, change))
    return total


@torch.no_grad()
def greedy(hf, prompt, steps, change=None, end=None):
    """The new tokens and their log-probabilities, from a whole pass for each, with no cache."""
    ids, logprobs = list(prompt), []
    for _ in range(steps):
        best = forward(hf, ids, change)[0][-1].log_softmax(-1).max(-1)
        if best.indices == end:
            break
        ids.append(int(best.indices))
        logprobs.append(float(best.values))
    return ids[len(prompt) :], logprobs
