"""The peers behind the interface of `Plain`, so that a loop is written once and runs in each."""

import copy
from importlib.util import find_spec

from benchmarks.common import bridge_around
from benchmarks.loops.plain import INPUTS, Plain, frozen_copy

# The order in which a block reaches them.
_KINDS = ("resid_pre", "head", "attn_out", "neuron", "mlp_out", "resid_post")


class TransformerLens(Plain):
    """It unembeds every token, as its own patching functions do."""

    def __init__(self, plain, name):
        super().__init__(plain.hf, plain.tokenizer, plain.clock)
        self.bridge = bridge_around(frozen_copy(plain.hf), copy.deepcopy(plain.tokenizer), name)

    def logits(self, tokens, hooks=None):
        def named(kind, layer, function):
            def hook(value, hook):
                return function(value.flatten(2)).view_as(value)

            name = "attn.hook_z" if kind == "head" else f"hook_{kind}"
            return f"blocks.{layer}.{name}", hook

        hooks = [named(*point, function) for point, function in (hooks or {}).items()]
        return self.bridge.run_with_hooks(tokens.ids, fwd_hooks=hooks)[tokens.at_last]


class Nnsight(Plain):
    def __init__(self, plain, name):
        from nnsight import NNsight

        super().__init__(frozen_copy(plain.hf), plain.tokenizer, plain.clock)
        self.traced = NNsight(self.hf.base_model)

    def stream(self, tokens, hooks=None):
        points = sorted(hooks or {}, key=lambda point: (point[1], _KINDS.index(point[0])))
        with self.traced.trace(tokens.ids, use_cache=False):
            for point in points:
                module = self.traced.get(self.path(*point))
                if point[0] in INPUTS:
                    module.input = hooks[point](module.input)
                else:
                    module.output = hooks[point](module.output)
            stream = self.traced.output.last_hidden_state.save()
        return stream  # noqa: RET504 (nnsight hands a saved value back by its variable's name)


class InterpEngine(Plain):
    """Only records, with its eager backend."""

    def __init__(self, plain, name):
        from interp_engine import EagerModel

        super().__init__(frozen_copy(plain.hf), plain.tokenizer, plain.clock)
        options = {"tokenizer": copy.deepcopy(plain.tokenizer), "dtype": self.hf.dtype}
        self.engine = EagerModel(name, hf_model=self.hf, device=str(self.hf.device), **options)

    def record(self, tokens, points):
        from interp_engine import Address, capture

        return capture(self.engine, tokens.ids, [Address(*point) for point in points]), None


_PEERS = {
    "TransformerLens": ("transformer_lens", TransformerLens),
    "nnsight": ("nnsight", Nnsight),
    "interp-engine": ("interp_engine", InterpEngine),
    # Captum wraps no model. It is given functions of the plain one.
    "Captum": ("captum", lambda plain, name: plain),
}


def wrap(peer, plain, name):
    """Returns `None` if the peer is not installed."""
    package, wrapper = _PEERS[peer]
    return wrapper(plain, name) if find_spec(package) else None
