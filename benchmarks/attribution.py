"""Attribution, DiffMask and the audit: python -m benchmarks.attribution"""

import networkx as nx
import numpy as np
import torch

import causal
from analyses.diffmask import SST, sentences
from benchmarks.common import in_turns, load, main, seconds

STORY = "The old lighthouse keeper climbed the stairs every evening, though no ship came. "


def prompt(model, length):
    return model.tokenizer(STORY * 30)["input_ids"][:length]


def flow(args):
    """The whole call, with its forward pass, against networkx's solving alone."""
    model = load(args)
    ids = prompt(model, 64)
    graph = nx.DiGraph(causal.attention_graph(model, ids))
    theirs, flows = seconds(
        lambda: [
            nx.maximum_flow_value(graph, (0, i), (model.n_layers, 63), "weight") for i in range(64)
        ],
        1,
    )
    time, result = seconds(
        lambda: causal.attribute(model, causal.Prompts(ids, 13), "flow", correct=False),
        args.repeats,
    )
    error = abs(result.scores[0] - np.divide(flows, sum(flows))).max().item()
    yield {
        "tokens": 64,
        "causal s": time,
        "networkx s": theirs,
        "ratio": theirs / time,
        "largest difference": error,
    }
    long = causal.Prompts(prompt(model, 512), 13)
    yield {
        "tokens": 512,
        "causal s": seconds(
            lambda: causal.attribute(model, long, "flow", correct=False, progress=False), 1
        )[0],
    }


def erasure(args):
    from captum.attr import FeatureAblation

    model = load(args)
    ids = prompt(model, 64)
    tokens = torch.tensor([ids], device=args.device)

    def margin(mask):
        embedded = model.hf.get_input_embeddings()(tokens) * mask[..., None]
        options = {"attention_mask": mask, "logits_to_keep": 1, "use_cache": False}
        chances = model.hf(inputs_embeds=embedded, **options).logits[:, 0].softmax(-1)
        return chances[:, 13] - chances[:, 11]

    def ours():
        prompts = causal.Prompts(ids, 13, 11)
        return causal.attribute(model, prompts, "erasure", precision=args.precision, progress=False)

    def captum():
        return FeatureAblation(margin).attribute(torch.ones_like(tokens), perturbations_per_eval=16)

    ours()
    (time, result), (theirs, expected) = in_turns([ours, captum], args.repeats)
    error = abs(result.scores[0, 1:] - expected[0, 1:].cpu().numpy()).max().item()
    yield {
        "causal s": time,
        "Captum s": theirs,
        "ratio": theirs / time,
        "largest difference": error,
    }


def explain(args):
    """`DiffMask.explain` against erasure. Its time does not depend on how long it trained."""
    model, texts = load(args, SST), sentences("dev")[:64]
    mask = causal.DiffMask(model).fit(texts[:16], steps=2)
    ours = seconds(lambda: mask.explain(texts, progress=False), args.repeats)[0]
    erasure = seconds(lambda: causal.attribute(model, texts, progress=False), args.repeats)[0]
    yield {"DiffMask": ours, "erasure": erasure, "ratio": erasure / ours}


def audit(args):
    model, texts = load(args, SST), sentences("dev")[:100]
    methods = ["erasure", "gradient_norm", "gradient_x_input", "lrp", "rollout"]
    time, report = seconds(
        lambda: causal.audit(model, texts, methods, tests=["perturbation"], progress=False), 1
    )
    for method, row in report.to_frame().iterrows():
        yield {
            "seconds in all": time,
            "method": method,
            **row[["comprehensiveness", "sufficiency"]],
        }


if __name__ == "__main__":
    main(__doc__, flow, erasure, explain, audit)
