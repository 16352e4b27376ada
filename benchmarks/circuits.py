"""Edge scores and circuits beside plain passes: python -m benchmarks.circuits"""

import torch

import causal
from benchmarks.common import ids_of, load, logit_diff_of, main, seconds


def passes(args):
    model = load(args)
    model.hf.requires_grad_(False)
    for corruption in ("swap", "abc"):
        yield {"corruption": corruption} | _ratios(
            model, causal.tasks.ioi(16, corruption=corruption), args.repeats
        )


def _ratios(model, pairs, repeats):
    ids, metric = ids_of(model, pairs.clean)[0], logit_diff_of(model, pairs)

    @torch.no_grad()
    def forward():
        model.hf(ids, logits_to_keep=1, use_cache=False)

    def with_backward():
        embedded = model.hf.get_input_embeddings()(ids).requires_grad_()
        metric(
            model.hf(inputs_embeds=embedded, logits_to_keep=1, use_cache=False).logits[:, 0]
        ).backward()

    circuit = causal.score_edges(model, pairs, "eap", progress=False).top(500)
    one, both, eap, run = (
        seconds(call, repeats)[0]
        for call in (
            forward,
            with_backward,
            lambda: causal.score_edges(model, pairs, "eap", progress=False),
            lambda: circuit.faithfulness(model, pairs, progress=False),
        )
    )
    return {
        "EAP s an example": eap / len(pairs),
        "EAP / (2 forward + backward)": eap / (one + both),
        "faithfulness / forward": run / one,
    }


if __name__ == "__main__":
    main(__doc__, passes)
