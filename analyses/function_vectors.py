"""Function vectors (Todd et al. 2024) in SmolLM2-135M-Instruct, on held-out inputs."""

import causal
from analyses.common import data, main

MODEL, TASKS = "HuggingFaceTB/SmolLM2-135M-Instruct", ("antonym", "country-capital", "present-past")


def accuracy(model, task, n=25, layers=range(2, 30, 3), most=300, seed=1):
    """The layer is chosen on examples that were fitted on."""
    vector = causal.function_vector(
        model, data("function-vectors", f"{task}.json"), n=n, held_out=0.3, seed=seed
    )
    tried = vector.evaluate(model, layers, vector.info["fitted"][: most // 5], controls=1)
    layer = tried["layer"][tried[tried["prompts"] == "vector"]["accuracy"].idxmax()]
    held_out = vector.info["held_out"][:most]
    return vector.evaluate(model, int(layer), held_out, seed=seed).assign(examples=len(held_out))


def zero_shot(n=25):
    model = causal.load(MODEL)
    return {task: accuracy(model, task, n) for task in TASKS}


if __name__ == "__main__":
    main(__doc__, zero_shot)
