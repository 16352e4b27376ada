"""A checkpoint resumes the same experiment, and no other. Examples keep their numbers."""

import functools
import json
import linecache
import subprocess
import sys

import numpy as np
import pytest
import torch

import causal
from causal import Apply, CausalError, Site, concepts
from causal.engine import identity, memory
from tests.conftest import close
from tests.families import build, random_pairs, tiny

PAIRS = random_pairs()


def sweep(folder, model=None, **options):
    return causal.patch(model or tiny("llama"), PAIRS, "head", checkpoint=folder, **options)


@pytest.fixture
def stop_running(monkeypatch):
    return lambda: monkeypatch.delattr("causal.engine.chunk.Chunk.pieces")


class Named:
    __name__ = "named"
    token = 3

    def __call__(self, logits, data):
        return logits[:, self.token]


def with_attribute():
    def metric(logits, data):
        return logits[:, metric.token]

    metric.token = 3
    return metric


@pytest.mark.parametrize("make", [Named, with_attribute])
def test_a_metrics_state_counts(make, tmp_path):
    metric = make()
    sweep(tmp_path, metric=metric)
    sweep(tmp_path, metric=make())
    metric.token = 4
    with pytest.raises(CausalError, match="another metric"):
        sweep(tmp_path, metric=metric)


def test_whatever_a_metric_can_reach_counts():
    class Settings:
        token = 3

        def pick(self, logits):
            return logits[:, self.token]

    def read(logits, data, settings):
        return settings.pick(logits)

    def by_default(logits, data, settings=Settings()):  # noqa: B008
        return settings.pick(logits)

    holder = Named()
    holder.settings = Settings()
    metrics, seen = (functools.partial(read, settings=Settings), by_default, holder), set()
    for name, value in (("token", 3), ("token", 4), ("pick", lambda self, logits: logits[:, 0])):
        setattr(Settings, name, value)
        seen |= set(map(identity.digest, metrics))
    assert len(seen) == 9
    assert identity.digest({"a": 1, "b": 2}) != identity.digest({"b": 2, "a": 1})
    column = torch.eye(3)[:1, 0]
    assert len({identity.digest(own) for own in (column, column.to_sparse(), torch.ones(1))}) == 1


@pytest.mark.parametrize("name", ["muted", "_muted"])
def test_a_flag_on_a_submodule_counts(name, tmp_path):
    model = causal.load(build("llama"))
    setattr(model.hf.model.layers[1].mlp, name, False)
    sweep(tmp_path, model)
    setattr(model.hf.model.layers[1].mlp, name, True)
    with pytest.raises(CausalError, match=f"another model.*mlp.{name}"):
        sweep(tmp_path, model)


def defined(source, path):
    path.write_text(source)
    linecache.checkcache(str(path))
    names = {"__name__": "study"}
    exec(compile(source, str(path), "exec"), names)
    return names["metric"]


def test_a_function_counts_by_its_source_and_not_its_bytecode(tmp_path, monkeypatch):
    plain = "def metric(logits, data):\n    return logits[:, 3]\n"
    tidied = '# Read.\n\ndef metric(logits, data):\n  """Three."""\n  return (logits[:,3])  # It.\n'
    before = identity.digest(defined(plain, tmp_path / "a.py"))
    monkeypatch.setattr("causal.engine.digests._FILLER", ())  # As if Python had other opcodes.
    assert identity.digest(defined(tidied, tmp_path / "b.py")) == before
    assert identity.digest(defined(plain.replace("3", "4"), tmp_path / "c.py")) != before


def test_an_upgrade_of_transformers_keeps_the_work(tmp_path, monkeypatch, stop_running):
    model = causal.load(build("llama"))
    expected = sweep(tmp_path, model)
    monkeypatch.setattr(identity, "version", lambda name: "99.0")
    monkeypatch.setattr("transformers.configuration_utils.__version__", "99.0")
    model.hf.config.new_option = True
    for block in model.hf.model.layers:
        block.mlp.__class__ = type("Renamed", (type(block.mlp),), {})
    stop_running()
    close(sweep(tmp_path, model).edited, expected.edited)


def test_an_upgrade_that_changes_the_logits_does_not(tmp_path, monkeypatch):
    model = causal.load(build("llama"))
    sweep(tmp_path, model)
    monkeypatch.setattr(identity, "version", lambda name: "99.0")
    model.hf.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    with pytest.raises(CausalError, match="its logits"):
        sweep(tmp_path, model)


def test_a_long_prompt_leaves_a_longrope_model_the_same(tmp_path, stop_running):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = causal.load(build("phi3", rope_parameters=rope, original_max_position_embeddings=12))
    expected = sweep(tmp_path, model)
    model.hf(torch.arange(30)[None])
    stop_running()
    close(sweep(tmp_path, model).edited, expected.edited)


def test_a_newer_checkpoint_is_refused(tmp_path):
    (tmp_path / "checkpoint.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(CausalError, match="Upgrade"):
        sweep(tmp_path)


# An example's number can be read from its first token.
IDS = np.column_stack([np.arange(3, 23), np.random.default_rng(0).integers(23, 59, (20, 3))])
NUMBERED = causal.Pairs(IDS, np.column_stack([IDS[:, :-1], IDS[:, -1] ^ 1]), 3, 4)
LAST = Site("resid_post", 1, position=-1)


@pytest.mark.parametrize(
    "verb",
    [
        lambda m: causal.learn_mask(m, NUMBERED, "head", size=2, steps=3),
        lambda m: causal.find_circuit(m, NUMBERED, 0.2, method="eap"),
        lambda m: concepts.align(m, NUMBERED, LAST, steps=3),
        lambda m: concepts.amnesic(m, NUMBERED.clean, LAST, IDS[:, -1] % 2),
        lambda m: concepts.amnesic(m, IDS, Site("resid_post", 1), (IDS % 2).tolist()),
    ],
)
@pytest.mark.filterwarnings("ignore::causal.CausalWarning")
def test_hold_out_splits_keep_each_examples_number(verb):
    model, seen = tiny("llama"), set()
    table = model.hf.get_input_embeddings().weight

    def note(rows, where):
        ids = torch.cdist(rows.detach(), table).argmin(1)
        seen.update(zip((ids - 3).tolist(), where.example.tolist(), strict=True))
        return rows

    with model.edit(Apply(Site("embed", position=0), note)):
        verb(model)
    assert seen == {(number, number) for number in range(20)}


@pytest.mark.filterwarnings("ignore::causal.CausalWarning")
def test_values_for_each_example_follow_it_into_the_held_out_part():
    model, vectors = tiny("llama"), torch.randn(20, 32, generator=torch.Generator().manual_seed(0))
    with model.edit(causal.Add(Site("resid_pre", 1, position=-1), vectors)):
        result = concepts.amnesic(model, NUMBERED.clean, LAST, IDS[:, -1] % 2)
        close(result.baseline, causal.score(model, NUMBERED)[result.dataset["example"].values])


@pytest.mark.filterwarnings("ignore::causal.CausalWarning")
def test_an_audit_passes_on_its_seed(monkeypatch):
    seeds, smoothgrad = set(), causal.attribution.METHODS["smoothgrad"]

    def watched(subject, *, seed=0):
        seeds.add(seed)
        return smoothgrad(subject, samples=2, seed=seed)

    monkeypatch.setitem(causal.attribution.METHODS, "smoothgrad", watched)
    causal.audit(tiny("llama"), PAIRS, ["smoothgrad"], tests=["polarity"], seed=7)
    assert seeds == {7}


@pytest.mark.filterwarnings("ignore::causal.CausalWarning")
def test_learn_mask_keeps_to_its_budget_to_the_end():
    model, sizes = causal.load(build("llama")), []
    with model.hf.model.embed_tokens.register_forward_hook(
        lambda m, a, out: sizes.append(len(out))
    ):
        causal.learn_mask(model, NUMBERED, "head", size=2, steps=2, memory=1)
    assert max(sizes) <= 2


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": 9000, "memory.current": 5000, "memory.stat": "inactive_file 1000"},
        {"job/memory.max": 6000, "job/memory.current": 1000, "job/step/memory.max": "max"},
        {"memory/job/memory.limit_in_bytes": 7000, "memory/job/memory.usage_in_bytes": 2000},
    ],
)
def test_the_default_budget_obeys_a_containers_limit(files, tmp_path, monkeypatch):
    from causal.engine.budget import budget_of

    for name, content in (files | {"membership": "0::/job/step"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    assert budget_of(None, torch.device("cpu")) == 5000 // 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit -d")
def test_a_result_past_a_ulimit_is_refused_at_once():
    code = """
import resource, causal
from tests.families import build
model = causal.load(build("gpt2", n_inner=4096))
resource.setrlimit(resource.RLIMIT_DATA, (4_500_000 * 1024,) * 2)
prompts = causal.Prompts([list(range(3, 59))] * 1000, 1)
causal.ablate(model, prompts, "neuron", by=("layer", "unit", "position"))
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "CausalError" in printed and "5.5 GB" in printed
