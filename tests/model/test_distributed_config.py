"""What `distributed_config=` does outside torchrun, and which device a rank takes."""

import pytest
import torch
from transformers.distributed import DistributedConfig

import causal
from causal.hooks.architecture.distributed_loading import options_for_this_rank
from tests.conftest import numbers
from tests.families import build, random_pairs


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    build("llama").save_pretrained(folder)
    return folder


@pytest.mark.parametrize("config", [DistributedConfig(), {}])
def test_a_config_that_splits_nothing_is_one_process(path, config):
    models = causal.load(path, distributed_config=config), causal.load(path)
    got, expected = (numbers(causal.patch(model, random_pairs(), "head")) for model in models)
    assert (got == expected).all() and not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"tp_size": 2}, {}, "torchrun --nproc-per-node 2"),
        (DistributedConfig(dp_replicate_size=4), {}, "torchrun --nproc-per-node 4"),
        (DistributedConfig(pp_size=2), {}, "Pipeline parallelism"),
        ({"tp": 2}, {}, "unexpected keyword argument 'tp'"),
        ({"ep_size": 2}, {}, "`ep_size` must divide"),
        (8, {}, "or a dict"),
        ({}, {"device": "cpu"}, "Drop device="),
        ({}, {"device_map": "auto"}, "Drop device="),
    ],
)
def test_a_config_that_cannot_work_is_refused(path, config, options, message):
    with pytest.raises(causal.CausalError, match=message):
        causal.load(path, distributed_config=config, **options)


def test_each_rank_takes_the_gpu_of_its_local_number(monkeypatch):
    current, backends = [], []
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda _: torch.device("cuda"))
    monkeypatch.setattr("torch.accelerator.device_count", lambda: 2)
    monkeypatch.setattr("torch.accelerator.current_device_index", lambda: 0)
    monkeypatch.setattr("torch.accelerator.set_device_index", current.append)
    monkeypatch.setattr(
        "torch.distributed.init_process_group", lambda backend, **_: backends.append(backend)
    )
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "1")
    device, options = options_for_this_rank(None, {"distributed_config": {"tp_size": 2}})
    assert [device] == current == [torch.device("cuda", 1)] and backends == ["nccl"]
    assert options["distributed_config"].dp_replicate_size == 2

    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(causal.CausalError, match="this machine has only 2"):
        options_for_this_rank(None, {"distributed_config": {}})
