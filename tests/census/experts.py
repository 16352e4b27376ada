"""A mixture of experts taken apart with plain hooks. Nothing here imports `causal`."""

import re

import torch


class Mixture:
    """Of one block. Tensors are `[token, ...]`, for one unpadded sequence."""

    def __init__(self, plain, block):
        found = {
            name: next((m for path, m in block.named_modules() if re.search(pattern, path)), None)
            for name, pattern in {
                "experts": r"(^|\.)experts$",
                "router": r"(^|\.)(gate|router)$",
            }.items()
        }
        self.plain, self.experts, self.router = plain, found["experts"], found["router"]

    def given(self, ids):
        """What the module of experts is called with."""
        seen = []
        hook = self.experts.register_forward_pre_hook(
            lambda _, args, kwargs: seen.extend([*args, *kwargs.values()]), with_kwargs=True
        )
        with hook:
            self.plain.forward(ids)
        return seen

    def share(self, ids, expert):
        rows, *route = self.given(ids)
        if not route:  # Llama 4 gives each expert every token, scaled by its weight.
            return self.experts(rows).view(-1, len(ids), rows.shape[-1])[expert]
        return self.experts(rows, route[0], route[1] * (route[0] == expert))

    def with_share(self, ids, expert, new):
        """The metric with one expert's share replaced."""
        change = new - self.share(ids, expert)

        def moved(_, args, output):
            output = output.clone()
            output[: len(change)] += change
            return output

        with self.experts.register_forward_hook(moved):
            return self.plain.metric(ids)

    def routed_like(self, ids, source):
        """The metric with the router's choices and weights taken from the source's run."""
        seen = []
        with self.router.register_forward_hook(lambda _, args, output: seen.append(output)):
            self.plain.forward(source)
        with self.router.register_forward_hook(lambda *_: seen[0]):
            return self.plain.metric(ids)

    def share_from(self, ids, expert, neurons):
        """What that expert would give if these were its neurons."""
        _, *route = self.given(ids)
        module, down = self.experts, self.experts.down_proj[expert]
        if not route:
            return neurons @ down
        output = neurons @ (down if module.is_transposed else down.T)
        output = output + module.down_proj_bias[expert] if module.has_bias else output
        output = module.post_expert_norm(output) if module.has_post_expert_norm else output
        return output * torch.sum(route[1] * (route[0] == expert), 1, keepdim=True)
