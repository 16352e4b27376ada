"""Cases that train masks: over components, DiffMask's over tokens, and a Rationalizer's."""

import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import KFold, cross_val_predict

import causal
from benchmarks.loops.cases import Trial, case


@case("learn_mask")
def learn_mask(setup):
    """A gate for each head is trained, and the hard mask is measured on other pairs."""

    def loop(plain):
        points = plain.points("head", setup.layers)
        gates = torch.zeros(len(points), plain.n_heads, device=plain.hf.device, requires_grad=True)
        optimiser = torch.optim.Adam([gates], 0.1)

        def runner(pairs):
            clean, corrupt = plain.twins(pairs)
            source, _ = plain.record(corrupt, points)
            wanted = plain.score(clean)

            def mixing(point, kept):
                kept = kept.repeat_interleave(source[point].shape[-1] // plain.n_heads)
                return lambda value: torch.lerp(source[point], value, kept.to(value))

            def loss(mask):
                hooks = {point: mixing(point, row) for point, row in zip(points, mask, strict=True)}
                return (plain.score(clean, hooks) - wanted).square().mean()

            return loss

        loss = runner(setup.pairs)
        with torch.enable_grad():
            for _ in plain.few(range(setup.size.steps)):
                optimiser.zero_grad()
                (loss(gates.sigmoid()) + gates.sigmoid().mean()).backward()
                optimiser.step()
        runner(setup.other_pairs)(gates > 0)

    options = {"size": 2, "held_out": setup.other_pairs, "refine": 0, "steps": setup.size.steps}
    site = causal.Site("head", setup.layers)
    ours = setup.verb(causal.learn_mask, setup.pairs, site, batch_size=setup.size.pairs, **options)
    return Trial(ours, loop)


def _texts(setup):
    return causal.Prompts(setup.prompts.text)


def _labelled(pairs):
    return causal.Prompts(pairs.clean.text, [number % 2 for number in range(len(pairs))])


def _passes(setup, forward, backward=0):
    return lambda plain: plain.passes(plain.tokens(setup.prompts), forward, backward)


@case("DiffMask.fit", passes=True)
def fit_diffmask(setup):
    """The clean run, a masked pass with its gradient at each step, and the hard mask's run."""
    steps = setup.size.steps
    ours = setup.call(causal.DiffMask(setup.model).fit, _texts(setup), steps=steps)
    return Trial(ours, _passes(setup, forward=2, backward=steps))


def _diffmask(setup):
    """It keeps the wrapper that it was fitted with, so its first call is already warm."""
    texts = setup.other_pairs.clean.text[:2]
    return setup.once(lambda: causal.DiffMask(setup.model).fit(texts, steps=1, progress=False))


@case("DiffMask.explain", passes=True)
def explain_diffmask(setup):
    return Trial(setup.call(_diffmask(setup).explain, _texts(setup)), _passes(setup, 1))


@case("DiffMask.evaluate", passes=True)
def evaluate_diffmask(setup):
    """The clean run, the learned mask and a random one."""
    return Trial(setup.call(_diffmask(setup).evaluate, _texts(setup)), _passes(setup, 3))


@case("Rationalizer.fit", passes=True)
def fit_rationalizer(setup):
    """The whole texts, a masked pass with its gradient at each step, and the rationales."""
    steps = setup.size.steps
    ours = setup.call(causal.Rationalizer(setup.model).fit, _labelled(setup.pairs), steps=steps)
    return Trial(ours, _passes(setup, forward=2, backward=steps))


def _rationalizer(setup):
    """It keeps the wrapper that it was fitted with, so its first call is already warm."""
    texts = _labelled(setup.other_pairs[:2])
    return setup.once(lambda: causal.Rationalizer(setup.model).fit(texts, steps=1, progress=False))


@case("Rationalizer.explain", passes=True)
def explain_rationalizer(setup):
    """One pass selects the tokens, and one gives the prediction that comes with them."""
    return Trial(setup.call(_rationalizer(setup).explain, _texts(setup)), _passes(setup, 2))


@case("Rationalizer.predict", passes=True)
def predict(setup):
    """One pass selects the tokens, and one reads them."""
    return Trial(setup.call(_rationalizer(setup).predict, _texts(setup)), _passes(setup, 2))


@case("Rationalizer.evaluate", passes=True)
def evaluate_rationalizer(setup):
    """The whole texts, the rationales and random ones, and forests that read masks and lengths."""

    def loop(plain):
        tokens = plain.tokens(setup.prompts)
        plain.passes(tokens, forward=3)
        labels, folds = _labelled(setup.pairs).answer, KFold(min(5, len(tokens)))
        for features in (tokens.is_real, tokens.last[:, None]):
            forest = RandomForestClassifier(min_samples_leaf=3)
            cross_val_predict(forest, features.cpu().numpy(), labels, cv=folds)

    ours = setup.call(_rationalizer(setup).evaluate, _labelled(setup.pairs))
    return Trial(ours, loop)
