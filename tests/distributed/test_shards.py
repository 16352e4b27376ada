"""How shards are found, what a call on them sends, and which sharded models are refused."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import causal
from benchmarks.sharded.counting import collectives
from causal import Add, Apply, Block, CausalError, Mean, Noise, Patch, Set, Site, Zero
from causal.hooks import HookManager
from causal.hooks.edits import Freeze
from causal.hooks.lowlevel import products
from tests.conftest import close, numbers, state
from tests.distributed.models import loaded, save
from tests.families import build, random_pairs, tokens

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::causal.CausalWarning")]
PAIRS = random_pairs([7, 5, 6])
IDS = torch.tensor([tokens(6)])
TP = {"tp_size": 2}


def fresh(path, **sizes):
    return AutoModelForCausalLM.from_pretrained(path, distributed_config=DistributedConfig(**sizes))


def overview(model):
    """Returns numbers from edits at every site, on shards and across them, and from gradients."""
    kinds = ("q", "k", "v", "pattern", "head", "head_out", "mlp_out")
    with warnings.catch_warnings(action="ignore"):
        return numbers(
            [
                *(causal.patch(model, PAIRS, Site(kind, 1), by="layer") for kind in kinds),
                causal.patch(model, PAIRS, "head"),
                causal.ablate(model, PAIRS, Site("neuron", 0, unit=[0, 20, -1]), by="unit"),
                model.gradient(PAIRS, "head"),
                model.run(PAIRS, logits="all").logits,
                model.weights("o"),
                model.weights("embed"),
                model.generate(
                    PAIRS, Zero(Site("head", 0, head=-1)), max_new_tokens=3, eos_token_id=None
                ),
            ]
        )


def overview_of(path, sizes):
    model = causal.load(path, distributed_config=DistributedConfig(**sizes))
    return overview(model), model._hooked.sharded.may_keep_apart


@pytest.mark.parametrize(
    ("family", "changes", "sizes", "keeps_apart"),
    [
        (
            "llama",
            {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
            TP,
            True,
        ),
        ("llama", {"intermediate_size": 49}, TP, True),
        ("gemma3", {}, TP, True),  # Its embedding is scaled, and its window slides.
        ("neox", {}, TP, True),  # Its queries, keys and values come from one layer.
        ("olmo2", {}, TP, True),  # Its heads are whole, and only its neurons are split.
        ("phi3", {}, TP, False),  # All its activations are whole.
        ("gpt-oss", {}, {"tp_size": 2, "ep_size": 2}, False),
        ("llama", {"attention_bias": True, "tie_word_embeddings": True}, {"fsdp_size": 2}, False),
    ],
)
def test_other_wirings_give_the_numbers_of_one_process(
    family, changes, sizes, keeps_apart, two, folder
):
    path = save(family, folder, **changes)
    for got, is_apart in two.run(overview_of, path, sizes):
        close(got, overview(causal.load(path)))
        assert is_apart == keeps_apart


def sharded_by_hand(way):
    mesh = init_device_mesh("cpu", (2,))
    hf = build("gpt2" if way == "fsdp" else "llama")
    if way == "fsdp":
        for module in (*hf.transformer.h, hf):
            fully_shard(module, mesh=mesh)
    else:
        plan = {"up_proj": ColwiseParallel(), "gate_proj": ColwiseParallel()}
        parallelize_module(hf.model.layers[0].mlp, mesh, plan | {"down_proj": RowwiseParallel()})
    return overview(causal.load(hf))


@pytest.mark.parametrize(("way", "family"), [("fsdp", "gpt2"), ("tensors", "llama")])
def test_a_model_that_torch_has_sharded_works_too(way, family, two):
    for got in two.run(sharded_by_hand, way):
        close(got, overview(causal.load(build(family))))


def mixing_heads(path, sizes):
    """Edits that read one rank's heads and write to another's, beside those that send nothing."""
    model = loaded(path, **sizes)
    source = PAIRS.corrupt
    direction = torch.arange(48.0).cos()
    patched = Patch(Site("head", 0, head=[1, 6]), source)
    variants = [
        [Patch(Site("head", 0, head=0), source, origin=Site("head", 0, head=7))],
        [patched],
        [patched, Apply(Site("head", 0), lambda rows, _: rows.flip(1))],
        [Patch(Site("neuron", 0), source), Zero(Site("neuron", 0, directions=direction))],
        [Patch(Site("neuron", 0, directions=direction), source)],
        [Zero(Site("head", 0, head=2)), Freeze(Site("pattern", 1, head=5))],
        [Block(Site("pattern", 0, head=6, position=-1, key=[0, 2]))],
        [Zero(causal.complement(Site("head", 0, head=5), within="head"))],
        [Set(Site("module", path="model.layers.0.mlp.up_proj", unit=[3, 40]), 2.0)],
    ]
    results = []
    with warnings.catch_warnings(action="ignore"):
        for engine in ("fast", "plain"):
            # The source's shards are fetched by whichever variant first needs them.
            for ordered in (variants[:-1], variants[-2::-1], variants[-1:]):
                results.append(causal.sweep(model, PAIRS, dict(enumerate(ordered)), engine=engine))
        results.append(model.run(PAIRS, patched, record="head")["head"])
    return numbers(results)


def test_an_edit_across_ranks_sees_every_ranks_values(two, folder):
    path = save("llama", folder)
    for got in two.run(mixing_heads, path, TP):
        close(got, mixing_heads(path, {}))


def in_half_precision(path, sizes):
    """Sweeps with every shortcut for large layers, which then count the tiny ones among them."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(products, "SMALLEST", 0)
        patch.setattr("causal.engine.sweeps.sweep_job.difference_form_pays", lambda rows: True)
        patch.setenv("CAUSAL_HALF_PRODUCTS", "1")
        options = {"distributed_config": DistributedConfig(**sizes)} if sizes else {}
        half = causal.load(path, dtype="bfloat16", **options)
        effects = causal.patch(half, PAIRS, "head")
        exact = [
            half.run(PAIRS).logits,
            half.gradient(PAIRS, "head"),
            causal.patch(causal.load(path, **options), PAIRS, "head", engine="fast"),
        ]
        in_bfloat16 = half.run(PAIRS, precision="full").logits.float()
    return numbers(exact), numbers(effects.edited), numbers(in_bfloat16), effects.info


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("llama", TP), ("llama", {"fsdp_size": 2}), ("mixtral", TP), ("mixtral", TP | {"ep_size": 2})],
)
def test_mixed_precision_and_the_fast_kernels_work_on_shards(family, sizes, two, folder):
    path = save(family, folder)
    exact, edited, in_bfloat16, _ = in_half_precision(path, {})
    for got in two.run(in_half_precision, path, sizes):
        close(got[0], exact)
        close(got[1], edited, 2e-3)
        close(got[2], in_bfloat16, 0.2)
        assert (got[3]["precision"], got[3]["runner"]) == ("mixed", "suffix")


SENDING_NOTHING = {
    "patch heads": lambda m: causal.patch(m, PAIRS, "head"),
    "patch patterns": lambda m: causal.patch(m, PAIRS, "pattern", by=("layer", "head")),
    "zero neurons": lambda m: causal.ablate(m, PAIRS, "neuron", to="zero"),
    "others": lambda m: causal.sweep(
        m, PAIRS, {"add": Add(Site("v", head=3), 1.0), "noise": Noise("neuron", 0.1)}
    ),
}
NO_SHARD = {"residual stream": lambda m: causal.patch(m, PAIRS, "resid_pre")}
GATHERING = {
    "mean": lambda m: causal.sweep(m, PAIRS, {"mean": Mean("head", PAIRS.corrupt)}),
    "direction": lambda m: causal.sweep(
        m, PAIRS, {"zero": Zero(Site("neuron", directions=torch.ones(48)))}
    ),
}


def extra_collectives(path):
    model = loaded(path, **TP)
    extra = {}
    with warnings.catch_warnings(action="ignore"):
        for name, call in (SENDING_NOTHING | NO_SHARD | GATHERING).items():
            call(model)  # The first call has self-checks.
            n_collectives, n_in_passes = collectives(model, lambda call=call: call(model))
            extra[name] = n_collectives - n_in_passes
    return extra


def test_an_edit_of_heads_or_neurons_adds_no_communication(two, folder):
    extra, _ = two.run(extra_collectives, save("llama", folder))
    # These few are the ranks' agreements, which any call has.
    agreements = extra["residual stream"]
    assert agreements <= 10
    assert all(extra[name] <= agreements for name in SENDING_NOTHING), extra
    assert all(extra[name] > agreements for name in GATHERING), extra


def leaves_the_model(path, sizes):
    hf, untouched = fresh(path, **sizes), fresh(path, **sizes)

    def gradient(model):
        model(IDS, labels=IDS).loss.backward()
        return model.model.layers[0].self_attn.v_proj.weight.grad.full_tensor()

    before = state(hf)
    model = causal.load(hf)
    overview(model)
    assert state(hf) == before
    close(gradient(hf), gradient(untouched), 1e-6)

    # The model has changed, and every rank has only its block of the change.
    with torch.no_grad():
        hf.model.layers[1].self_attn.o_proj.weight.zero_()
    assert not model.run(IDS, record="attn_out")["attn_out"][:, 1].any()

    with model.edit(Zero(Site("head", 0, head=7))), pytest.raises(CausalError, match="no gradient"):
        hf(IDS).logits.sum().backward()


@pytest.mark.parametrize("sizes", [TP, {"fsdp_size": 2}])
def test_the_model_runs_and_trains_as_before(sizes, two, folder):
    two.run(leaves_the_model, save("llama", folder), sizes)


def calling_a_split_layer(path, sizes):
    with torch.inference_mode():  # A whole script is often run in it.
        options = {"distributed_config": sizes} if sizes else {}
        model = causal.load(path, **options)
    queries = model.hf.model.layers[1].self_attn.q_proj
    edit = Apply(Site("resid_post", 0), lambda rows, _: rows + queries(rows).mean(-1, keepdim=True))
    with model.edit(edit), torch.inference_mode():
        by_hand = model.hf(IDS).logits
    return numbers([by_hand, causal.sweep(model, PAIRS, {"queries": edit})])


def test_a_function_gets_whole_tensors_from_the_layers_that_it_calls(two, folder):
    path = save("llama", folder)
    for got in two.run(calling_a_split_layer, path, TP):
        close(got, calling_a_split_layer(path, {}))


def sampling_by_hand(path, sizes):
    model = loaded(path, **sizes)
    with model.edit(Zero(Site("head", 0, head=7))):
        torch.manual_seed(dist.get_rank() if sizes else 0)
        return numbers(model.hf.generate(IDS, do_sample=True, max_new_tokens=5))


def test_ranks_sample_alike_though_they_were_seeded_inside_the_block(two, folder):
    path = save("llama", folder)
    for got in two.run(sampling_by_hand, path, TP):
        close(got, sampling_by_hand(path, {}))


def writing_to_gathered_weights(path):
    model = causal.load(path, distributed_config={"fsdp_size": 2})
    hf, edit = model.hf, Zero(Site("head", 0, head=7))
    norm = hf.model.norm
    # The attribute is a copy of the weight, and only the first rank holds its first entry.
    writes = (lambda: norm.weight.data[0].add_(1), lambda: next(norm.parameters()).data.add_(1))
    for write in writes:
        for use in (lambda: hf(IDS), lambda: model.run(IDS)):
            with pytest.raises(CausalError, match="was changed"), model.edit(edit):
                write()
                use()
                pytest.fail("The model ran.")
        with pytest.raises(CausalError, match="was changed"), model.edit(edit):
            write()

    hf.requires_grad_(False)
    norm.requires_grad_(True)
    with model.edit(edit), pytest.raises(CausalError, match="no gradient"):
        hf(IDS).logits.sum().backward()


def test_a_write_or_a_gradient_that_a_gathered_weight_would_lose_is_refused(two, folder):
    two.run(writing_to_gathered_weights, save("llama", folder))


def base_under_fsdp(path):
    import peft

    torch.manual_seed(0)
    hf = peft.get_peft_model(fresh(path, fsdp_size=2), peft.LoraConfig(target_modules=["q_proj"]))
    return _refusal(causal.load(hf).without_adapter)


def test_an_adapter_cannot_be_left_out_under_fsdp(two, folder):
    for message in two.run(base_under_fsdp, save("llama", folder)):
        assert "base model by name" in message


def _refusal(function):
    with pytest.raises(CausalError) as error:
        function()
    return str(error.value)


def refusals(path):
    hooked = causal.load(fresh(path, **TP))
    hooked.hf.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda *_: None)
    sharded_later = causal.load(build("llama"))
    fully_shard(sharded_later.hf, mesh=init_device_mesh("cpu", (2,)))
    wrapped = FullyShardedDataParallel(build("llama"), device_id=torch.device("cpu"))
    # Each rank takes this mean over only its own neurons.
    wrong = fresh(path, **TP)
    wrong.model.layers[0].mlp.act_fn.forward = lambda x: (
        x / x.square().mean(-1, keepdim=True).sqrt()
    )
    return {
        "Apply": _refusal(lambda: hooked.run(IDS)),
        "once the model is sharded": _refusal(lambda: sharded_later.run(IDS)),
        "Only causal.load": _refusal(lambda: HookManager(hooked.hf).run(IDS)),
        "first version of FSDP": _refusal(lambda: causal.load(wrapped)),
        "version of FSDP": _refusal(lambda: causal.load(wrapped.module)),
        "pipeline": _refusal(lambda: causal.load(fresh(path, pp_size=2))),
        "other logits": _refusal(lambda: causal.load(wrong)),
    }


def test_what_cannot_be_confirmed_is_refused_on_every_rank(two, folder):
    for messages in two.run(refusals, save("llama", folder)):
        for words, message in messages.items():
            assert words in message


def too_few_heads(path):
    try:
        return overview(loaded(path, tp_size=4))
    except CausalError as error:
        return str(error)


def test_more_ranks_than_key_heads_are_refused_or_right(four, folder):
    path = save("llama", folder, num_key_value_heads=2)
    for got in four.run(too_few_heads, path):
        if isinstance(got, str):
            assert "key/value heads" in got
        else:
            close(got, overview(loaded(path)))


def plain_hook_on_the_owner(path):
    """Zeroes head 5 as a user would, on the rank that holds it."""
    model = loaded(path, **TP)
    ours = model.run(IDS, Zero(Site("head", 0, head=5)), logits="all").logits

    def zero(module, args):
        if dist.get_rank() == 1:
            args[0][..., 4:8] = 0

    with model.hf.model.layers[0].self_attn.o_proj.register_forward_pre_hook(zero), torch.no_grad():
        close(ours, model.hf(IDS).logits, 1e-5)


def test_a_head_is_the_one_that_its_rank_holds(two, folder):
    two.run(plain_hook_on_the_owner, save("llama", folder))
