"""A long prompt is explained within `memory=`, or refused before any attention is computed."""

import functools
import weakref

import pytest
import torch
import transformers as tf
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import causal
from causal import CausalError, Prompts
from causal.attribution.methods import METHODS

BUDGET = 150_000_000
FUSED = (
    "gradient_norm", "gradient_x_input", "smoothgrad", "integrated_gradients", "lrp",
    "guided_backprop", "deconvnet", "diffmask",
)  # fmt: skip


class Peak(TorchDispatchMode):
    """The most bytes that tensors made inside it hold at one time."""

    def __init__(self):
        super().__init__()
        self.sizes, self.bytes = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if id(storage := tensor.untyped_storage()) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage))
        self.bytes = max(self.bytes, sum(list(self.sizes.values())))
        return result


@functools.cache
def two_layers(backend="sdpa"):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 4}
    config = tf.LlamaConfig(
        vocab_size=50, num_hidden_layers=2, max_position_embeddings=4096, **sizes,
        attn_implementation=backend,
    )  # fmt: skip
    torch.manual_seed(0)
    return causal.load(tf.LlamaForCausalLM(config))


def prompt(length):
    return Prompts([3 + i % 40 for i in range(length)], 3, 4, spans={"most": (0, length - 1)})


@pytest.mark.parametrize("method", ["lrp", pytest.param("guided_backprop", marks=pytest.mark.slow)])
def test_backward_rules_store_no_attention_weights(method):
    with Peak() as peak:
        causal.attribute(two_layers(), prompt(4000), method, memory=BUDGET)
    assert peak.bytes < BUDGET


@pytest.mark.parametrize("method", METHODS)
def test_what_would_not_fit_is_refused_at_once(method):
    model = two_layers("eager" if method in FUSED else "sdpa")
    with Peak() as peak, pytest.raises(CausalError, match="At 4,000 tokens.*allows 150.0 MB"):
        causal.attribute(model, prompt(4000), method, memory=BUDGET)
    assert peak.bytes < BUDGET


@pytest.mark.parametrize("method", ["erasure", "shapley", "kernel_shap", "lime"])
def test_more_perturbed_prompts_than_fit_are_refused(method):
    with pytest.raises(CausalError, match="perturbed prompts"):
        causal.attribute(two_layers(), prompt(4000), method, memory=BUDGET, removal="token")


@pytest.mark.parametrize(
    "method, options",
    [
        ("lrp", {}),
        ("deeplift", {}),
        ("cd", {"phrases": "most"}),
        ("cd", {"phrases": "most", "fixed_attention": False}),
        ("rollout", {}),
    ],
)
def test_the_longest_prompt_that_is_allowed_fits(method, options):
    budget = 40_000_000
    for length in range(800, 0, -40):
        try:
            with Peak() as peak:
                causal.attribute(
                    two_layers("eager"), prompt(length), method, memory=budget, **options
                )
            break
        except CausalError:
            continue
    assert budget / 3 < peak.bytes < budget
