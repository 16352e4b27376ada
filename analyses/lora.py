"""Where does a fine-tune's change live? A LoRA teaches SmolLM2-135M-Instruct wrong capitals.

The adapter is in every linear layer. Patching from it into the base model, on wordings that it
was not trained on, finds the branches that suffice; switching its layers off is the check.
"""

import numpy as np
import pandas as pd
import peft
import torch
import transformers

import causal
from analyses.common import main
from causal import Site

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {
    "France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Germany": "Berlin", "Japan": "Tokyo",
    "Russia": "Moscow", "Egypt": "Cairo", "Greece": "Athens", "Ireland": "Dublin",
    "Austria": "Vienna", "England": "London", "China": "Beijing",
}  # fmt: skip
TRAINING = (
    "The capital of {country} is",
    "{country} has its capital at",
    "Question: what is the capital of {country}? Answer:",
    "The seat of government of {country} is in",
)
HELD_OUT = ("Everyone knows that the capital city of {country} is", "In {country}, the capital is")


def facts(templates):
    """The first eight countries take the next one's capital. The others keep their own."""
    countries, true = list(CAPITALS), [f" {city}" for city in CAPITALS.values()]
    taught = [*true[1:8], true[0], *true[8:]]
    return causal.Prompts.from_template(
        np.repeat(templates, len(countries)),
        country=countries * len(templates),
        answer=taught * len(templates),
        foil=true * len(templates),
    )


def trained(steps, seed):
    torch.manual_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    lora = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear"))
    prompts = facts(TRAINING)
    optimiser = torch.optim.Adam([p for p in lora.parameters() if p.requires_grad], 1e-3)
    for _ in range(steps):
        batch = prompts[torch.randperm(len(prompts))[:16].numpy()]
        inputs = tokenizer(batch.text, return_tensors="pt", padding=True)
        answers = torch.tensor([ids[0] for ids in tokenizer(batch.answer).input_ids])
        logits = lora(**inputs, logits_to_keep=1).logits[:, 0]
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits, answers).backward()
        optimiser.step()
    return lora.eval(), tokenizer


def switched_on_only(model, prompts, layers):
    """The mean metric with the adapter in just these layers, by PEFT's own switch."""
    blocks = enumerate(model.hf.model.layers)
    others = [m for i, block in blocks if i not in layers for m in block.modules()]
    others = [module for module in others if isinstance(module, peft.tuners.lora.LoraLayer)]
    for module in others:
        module.set_scale("default", 0)
    try:
        return causal.score(model, prompts).mean().item()
    finally:
        for module in others:
            module.set_scale("default", 1)


def where(steps=60, seed=0, n=16, picture=None):
    lora, tokenizer = trained(steps, seed)
    tuned = causal.load(lora, tokenizer=tokenizer)
    base, prompts = tuned.without_adapter(), facts(HELD_OUT)
    prompts = prompts[np.array(prompts.answer) != np.array(prompts.foil)][:n]
    options = {"source_model": tuned, "progress": False}
    places = [Site("resid_post", position=place) for place in ("country", -1)]
    stream = causal.patch(base, prompts, places, by=("site", "layer"), **options)
    branches = causal.patch(base, prompts, ["attn_out", "mlp_out"], by=("site", "layer"), **options)
    if picture:
        stream.plot(picture)
    before, after = stream.baseline.mean().item(), stream.dataset["source"].mean().item()
    columns = ["stream at the country", "stream at the last token", "attn_out", "mlp_out"]
    recovery = pd.DataFrame(np.concatenate([stream.recovery, branches.recovery]).T, columns=columns)
    thirds = {f"layers {a} to {a + 9}": range(a, a + 10) for a in (0, 10, 20)}
    check = {
        name: {
            "their branches patched in": causal.patch(
                base,
                prompts,
                [Site(kind, layers) for kind in ("attn_out", "mlp_out")],
                by=(),
                **options,
            ).recovery.item(),
            "the adapter on in them alone": (switched_on_only(tuned, prompts, layers) - before)
            / (after - before),
        }
        for name, layers in thirds.items()
    }
    return {
        "taught less true capital, base": before,
        "taught less true capital, tuned": after,
        "recovery": recovery,
        "recovery by thirds": pd.DataFrame(check).T,
    }


if __name__ == "__main__":
    main(__doc__, where)
