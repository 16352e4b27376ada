"""`attn_in`, `scores`, `head_out`, `mlp_in` and `neuron_pre`."""

import pytest
import torch

import causal
from causal import Add, Block, CausalError, Mean, Noise, Patch, Set, Site, Zero
from tests.census.models import loaded
from tests.conftest import both, close, unadvised
from tests.families import FAMILIES, build, pairs_for, quick_first, random_pairs, tiny, tokens

pytestmark = unadvised
INNER = ["attn_in", "scores", "head_out", "mlp_in", "neuron_pre"]


def _stack(family):
    return "encoder" if family in ("t5", "bart") else None


@pytest.mark.parametrize("family", quick_first(FAMILIES))
@torch.no_grad()
def test_shares_and_the_bias_make_the_projections_output(family):
    model, pairs = tiny(family), pairs_for(family, lengths=(6,))
    site = Site("head_out", 1, stack=_stack(family))
    arch, seen = model._hooked.arch, []
    out = arch.locations[arch.points(site)[0]].module
    with out.register_forward_hook(lambda _, args, output: seen.append(output)):
        shares = model.run(pairs, record=site)[site]
    close(shares.sum(2) + (0 if out.bias is None else out.bias), seen[-1])
    zeroed = both(causal.ablate, model, pairs, site)
    close(zeroed.edited, causal.ablate(model, pairs, site._narrow(kind="head")).edited)


@pytest.mark.parametrize("family", ["qwen3_5_text", "falcon_h1", "nemotron_h"])
def test_hybrids_have_them_on_both_engines(family):
    model, pairs = loaded(family), random_pairs()
    layers = model.describe()["layers"]
    assert layers["attn_in"] == layers["attn_out"] and layers["mlp_in"] == layers["mlp_out"]
    sites = [Site(kind, position=[2, -1]) for kind in INNER if layers[kind]]
    both(causal.patch, model, pairs, sites, by=("site", "layer", "position"))
    heads, shares = (causal.ablate(model, pairs, kind).edited for kind in ("head", "head_out"))
    close(shares, heads)


def test_an_adapted_projection_has_shares():
    import peft

    config = peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False)
    model, pairs = causal.load(peft.get_peft_model(build("llama"), config)), random_pairs()
    shares = both(causal.ablate, model, pairs, "head_out")
    close(shares.edited, causal.ablate(model, pairs, "head").edited)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gptj", "bloom"])
def test_no_edit_of_scores_lets_a_token_see_a_later_one(family):
    model, ids = tiny(family), tokens(4)
    run = model.run(ids, Zero("scores"), record=["scores", "pattern"])
    even = torch.ones(4, 4).tril() / torch.arange(1, 5)[:, None]
    close(run["pattern"][0, 1, :, 2], even)
    close(run["scores"].softmax(-1), run["pattern"])


def test_scores_of_a_padded_batch_give_its_patterns():
    run = tiny("mistral").run(random_pairs(), record=["scores", "pattern"])
    close(
        run["scores"].softmax(-1).transpose(1, 2)[run.mask],
        run["pattern"].transpose(1, 2)[run.mask],
    )


def test_block_takes_scores_and_equals_a_very_low_score():
    model, pairs, site = tiny("llama"), random_pairs(), Site("scores", 1, position=-1, key=[1, 2])
    close(causal.score(model, pairs, Block(site)), causal.score(model, pairs, Add(site, -1e4)))


@pytest.mark.parametrize("kind", INNER)
def test_every_edit_runs_on_both_engines(kind):
    model, pairs, site = tiny("gemma2"), random_pairs((7, 7)), Site(kind, 1)
    values = model.run(pairs.corrupt, record=site)[site]
    edits = [Patch(site, pairs.corrupt), Set(site, values), Mean(site, pairs.corrupt)]
    edits += [Noise(site, 1), Add(site.replace(position=-2), 0.5), Zero(site)]
    result = both(causal.sweep, model, pairs, dict(enumerate(edits)))
    close(result.edited[0], result.edited[1])
    assert result.edited.notnull().all() and abs(result.effect[0]).max() > 1e-3
    with model.edit(edits[-1]), torch.no_grad():
        logits = model.hf(torch.tensor(pairs.clean.text)).logits[:, -1]
    close(logits, model.run(pairs, edits[-1]).logits)


def test_a_mean_of_scores_needs_the_same_keys():
    pairs = random_pairs()
    with pytest.raises(CausalError, match="unequal length"):
        causal.ablate(tiny("gpt2"), pairs, Site("scores", position=-1), to="mean")


def test_the_activation_of_scores_is_over_the_keys_that_are_seen():
    model, ids, site = tiny("gpt2"), tokens(5), Site("scores", 1, head=2, position=2)
    got = causal.score(model, ids, metric=causal.metrics.activation(site))
    close(got[0], model.run(ids, record=site)[site][0, :3].mean())


def test_a_fused_activation_does_not_hide_its_input():
    model = causal.load(build("gpt2", hidden_size=128))
    both(causal.patch, model, random_pairs(), Site("neuron_pre", 0), by="position", tolerance=1e-3)


def test_paths_start_at_shares_and_end_at_what_a_branch_reads():
    model, pairs = tiny("llama"), random_pairs()
    direct = [causal.path_patch(model, pairs, kind).edited for kind in ("head", "head_out")]
    close(*direct)
    for reads, same in (("attn_in", "head"), ("mlp_in", "mlp_out")):
        close(
            *(
                causal.path_patch(model, pairs, Site("head", 0), Site(k, 2)).edited
                for k in (reads, same)
            )
        )
    with pytest.raises(CausalError, match="held still"):
        causal.self_repair(model, pairs, "neuron_pre")


def test_a_branch_that_reads_the_stream_twice_is_refused():
    hf = build("llama")
    for block in hf.model.layers:

        class Twice(torch.nn.Module):
            def __init__(self, mlp):
                super().__init__()
                self.gate, self.up, self.down = mlp.gate_proj, mlp.up_proj, mlp.down_proj

            def forward(self, one, other):
                return self.down(self.gate(one).relu() * self.up(other))

        def forward(stream, block=block, **named):
            stream = stream + block.self_attn(block.input_layernorm(stream), **named)[0]
            normed = block.post_attention_layernorm(stream)
            return stream + block.mlp(normed, normed)

        block.mlp, block.forward = Twice(block.mlp), forward
    table = causal.load(hf).describe()
    assert not table["layers"]["mlp_in"] and table["layers"]["neuron_pre"] == [0, 1, 2]
