"""Every attribution method through `causal.audit`, on DistilBERT sentiment and on GPT-2 with
BLiMP.
"""

from pathlib import Path

import causal
from analyses.blimp import with_evidence
from analyses.common import main
from analyses.diffmask import MASK_FILE, SST, sentences, sentiment
from causal.attribution.methods import METHODS

# Fewer samples than the defaults, so that two cores suffice.
LIGHTER = {
    "integrated_gradients": {"steps": 16},
    "smoothgrad": {"samples": 8},
    "shapley": {"samples": 4, "exact_up_to": 6},
    "kernel_shap": {"samples": 48},
    "lime": {"samples": 48},
}


def report(model, prompts, more=None, **options):
    methods = {name: (name, LIGHTER.get(name, {})) for name in METHODS}
    methods["lrp, fixed attention"] = ("lrp", {"fixed_attention": True})
    methods["cd, decomposed attention"] = ("cd", {"fixed_attention": False})
    found = causal.audit(model, prompts, methods | (more or {}), **options)
    return {"report": found.to_frame().round(2), "verdicts": "\n" + "\n".join(found.verdicts)}


def distilbert(n=30):
    model = causal.load(SST)
    short = [text for text in sentences("dev") if 8 <= len(model.tokens(text)) <= 14][:n]
    if not Path(MASK_FILE).exists():
        sentiment()
    return report(
        model, short, {"DiffMask, trained": causal.DiffMask.load(MASK_FILE, model).explain(short)}
    )


def gpt2(n=40):
    model = causal.load("gpt2")
    prompts = with_evidence(model, "distractor_agreement_relational_noun", n)
    # The shortcut test has models of its own, so its figures would be those above.
    return report(
        model, prompts, tests=("perturbation", "polarity", "predictive_power", "randomization")
    )


if __name__ == "__main__":
    main(__doc__, distilbert, gpt2)
