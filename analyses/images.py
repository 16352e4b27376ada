"""Patching between two photographs in ViT: where is the class, and when does it reach [CLS]?

The photographs come with scikit-learn: a dahlia and a Chinese temple.
"""

import numpy as np
import pandas as pd
from sklearn.datasets import load_sample_image

import causal
from analyses.common import main
from causal import Site

MODEL = "google/vit-base-patch16-224"


def pair_for(model):
    """The answer is what the model says of the flower, and the foil what it says of the temple."""
    flower, temple = (load_sample_image(name) for name in ("flower.jpg", "china.jpg"))
    answer, foil = model.run(causal.Prompts(images=[flower, temple])).logits.argmax(-1).tolist()
    return causal.Pairs(images=flower, corrupt_images=temple, answer=answer, foil=foil)


def handover():
    model = causal.load(MODEL)
    pair, labels = pair_for(model), model.hf.config.id2label
    places = [Site("resid_pre", position=place) for place in ("image", 0)]
    stream = causal.patch(model, pair, places, by=("site", "layer"), progress=False)
    return {
        "flower": labels[pair.answer[0]],
        "temple": labels[pair.foil[0]],
        "logit difference, temple": stream.baseline.item(),
        "logit difference, flower": stream.dataset["source"].item(),
        "recovery": pd.DataFrame(stream.recovery.to_numpy().T, columns=["all patches", "[CLS]"]),
    }


def patches(layers=(0, 4, 8, 11), picture="patches.png"):
    """The flower lies in the middle of its photograph, so the middle patches should matter."""
    model = causal.load(MODEL)
    site = Site("resid_pre", layers, position="image")
    result = causal.patch(model, pair_for(model), site, progress=False)
    result.plot(picture)
    effect, middle = result.effect.to_numpy().reshape(-1, 14, 14), np.zeros((14, 14), bool)
    middle[4:10, 4:10] = True
    columns = {"middle 36": effect[:, middle].mean(1), "other 160": effect[:, ~middle].mean(1)}
    return {"mean effect of one patch": pd.DataFrame(columns, index=list(layers))}


if __name__ == "__main__":
    main(__doc__, handover, patches)
