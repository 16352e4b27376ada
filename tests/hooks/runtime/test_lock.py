"""Edit blocks in any order and in any thread, and interrupts at any moment."""

import random
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch

import causal
from causal import Site, Zero
from causal.engine.verbs import recorded
from causal.hooks import HookManager
from tests.conftest import close, state
from tests.families import build, random_pairs, tokens

IDS, PAIRS = torch.tensor([tokens(6)]), random_pairs()
EDITS = [Zero(Site("head", 0, head=1)), Zero(Site("pattern", 1, head=2))]


@pytest.fixture
def model():
    return causal.load(build("llama"))


@pytest.mark.parametrize("first", [0, 1])
def test_blocks_may_be_left_in_any_order(model, first):
    before, clean = state(model.hf), model.hf(IDS).logits
    remaining = model.run(IDS, EDITS[1 - first]).logits
    blocks = [model.edit(edit) for edit in EDITS]
    for block in blocks:
        block.__enter__()
    blocks.pop(first).__exit__(None, None, None)
    close(model.run(IDS).logits, remaining)
    close(model.hf(IDS).logits[:, -1], remaining)
    blocks.pop().__exit__(None, None, None)
    assert state(model.hf) == before and torch.equal(model.hf(IDS).logits, clean)
    close(model.run(IDS).logits, clean[:, -1])


@pytest.fixture
def restless():
    """Threads switch as often as they can."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def test_each_thread_sees_only_its_own_block(model, restless):
    def work(edit, together=None):
        with model.edit(edit):
            if together:
                together.wait(60)
            return [causal.patch(model, PAIRS, "head").edited, model.hf(IDS).logits]

    before, expected, together = state(model.hf), list(map(work, EDITS)), threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        for _ in range(10):
            found = pool.map(work, EDITS, [together] * 2)
            for got, wanted in zip(sum(found, []), sum(expected, []), strict=True):
                close(got, wanted)
    assert state(model.hf) == before


def test_the_users_forward_pass_runs_beside_sweeps(model, restless):
    clean, expected, passes = model.hf(IDS).logits, causal.patch(model, PAIRS, "head").edited, 0
    with ThreadPoolExecutor(1) as pool:
        sweeps = [pool.submit(causal.patch, model, PAIRS, "head") for _ in range(10)]
        while not sweeps[-1].done():
            close(model.hf(IDS).logits, clean)
            passes += 1
    assert passes
    for sweep in sweeps:
        close(sweep.result().edited, expected)


@pytest.mark.parametrize("earlier, opener", [(False, "main"), (True, "main"), (False, "other")])
def test_a_worker_beside_a_block_is_told_that_it_is_unedited(model, earlier, opener):
    def work():
        with ThreadPoolExecutor(1) as pool:
            if earlier:
                pool.submit(int).result()
            with model.edit(EDITS[0]):
                return pool.submit(model.hf, IDS).result().logits

    with pytest.warns(causal.CausalWarning, match="covers only the thread"):
        with ThreadPoolExecutor(1) as other:
            got = work() if opener == "main" else other.submit(work).result()
    close(got, model.hf(IDS).logits)


def interrupted(call, at):
    """Interrupt before the library's line number `at`, and count its lines."""
    lines = 0

    def on_line(frame, event, _):
        nonlocal lines
        lines += event == "line"
        if event == "line" and lines == at:
            raise KeyboardInterrupt
        return on_line

    sys.settrace(
        lambda f, *_: on_line if f.f_globals.get("__name__", "")[:7] == "causal." else None
    )
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return lines


def edited_forward(model):
    with model.edit(EDITS[1]):
        model.hf(IDS)


CALLS = {
    "run": lambda model: model.run(IDS, EDITS, "resid_mid"),
    "edit": edited_forward,
    "generate": lambda model: model.generate(IDS, EDITS, max_new_tokens=1),
    "sweep": lambda model: causal.patch(model, PAIRS[0], Site("head", 1)),
    "gradient": lambda model: causal.attribute(model, PAIRS[0], "lrp"),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_on_any_line_leaves_nothing_behind(name, tries=200):
    hf = build("llama", num_hidden_layers=2).train()
    hf.lm_head.weight.requires_grad_(False)
    model, draw = causal.load(hf), random.Random(name)
    before, logits = state(hf), hf(IDS).logits
    CALLS[name](model)
    lines = interrupted(lambda: CALLS[name](model), 0)
    for at in draw.sample(range(1, lines), min(tries, lines - 1)):
        interrupted(lambda: CALLS[name](model), at)
        assert state(hf) == before and torch.is_grad_enabled(), at
    with ThreadPoolExecutor(1) as pool:
        close(pool.submit(model.run, IDS).result(60).logits, logits[:, -1])


def edited_module(model):
    hooks = HookManager(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    with hooks.edit(causal.Mean(Site("module", path="0"), torch.eye(2))):
        pass


OTHER_CALLS = {
    "load": lambda model: causal.load(model.hf),
    "sample": lambda model: model.sample(IDS, EDITS, max_new_tokens=2),
    "rerun": lambda model: causal.patch(model, PAIRS[0], Site("head", 1)).rerun(model),
    "module": edited_module,
}


@pytest.mark.parametrize("name", CALLS | OTHER_CALLS)
def test_gradients_are_back_on_if_an_interrupt_skips_torchs_cleanup(name, monkeypatch):
    model, leave = causal.load(build("llama", num_hidden_layers=2)), torch.no_grad.__exit__
    interrupted_at = set()

    def interrupt_once(block, *error):
        """Interrupts at each place in the library that would turn gradients on again."""
        place = tuple((frame.f_code, line) for frame, line in traceback.walk_stack(None))
        in_library = any(code.co_filename.startswith(causal.__path__[0]) for code, _ in place)
        if block.prev and in_library and place not in interrupted_at:
            interrupted_at.add(place)
            raise KeyboardInterrupt
        leave(block, *error)

    monkeypatch.setattr(torch.no_grad, "__exit__", interrupt_once)
    n_places = None
    while n_places != len(interrupted_at):
        n_places = len(interrupted_at)
        with torch.enable_grad():  # A failure then leaves the other tests alone.
            with suppress(KeyboardInterrupt):
                (CALLS | OTHER_CALLS)[name](model)
            assert torch.is_grad_enabled()
    assert n_places or name == "edit"  # The user's own forward pass keeps its gradients.


def test_an_interrupt_does_not_stop_later_calls_from_being_recorded(monkeypatch):
    monkeypatch.setattr("causal.engine.verbs.FUNCTIONS", {})
    call = recorded(lambda: None)
    for at in range(1, interrupted(call, 0) + 1):
        interrupted(call, at)
    assert "call" in causal.patch(causal.load(build("llama")), PAIRS[0], Site("head", 1)).info
