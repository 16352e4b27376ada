"""The guide's program, Slurm script and command line, under the real torchrun on this machine."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import causal
from benchmarks.loops.inputs import small_tokenizer
from tests.conftest import close, numbers
from tests.distributed.models import save
from tests.manual import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::causal.CausalWarning"),
    pytest.mark.skipif(sys.platform != "linux", reason="The scripts are for Linux."),
]
GUIDE = (ROOT / "docs/guides/devices.md").read_text("utf-8")
N_PAIRS = 4
# These stand in for Slurm on one machine.
SLURM = """
srun() { shift; "$@"; }
scontrol() { echo 127.0.0.1; }
SLURM_NNODES=1 SLURM_JOB_ID=1
"""


@pytest.fixture(scope="module")
def path(folder):
    path = save("llama", folder, vocab_size=len(small_tokenizer()))
    small_tokenizer().save_pretrained(path)
    return path


def from_guide(language, path):
    """The guide's block of code, for a tiny model on two ranks."""
    (code,) = re.findall(rf"(?s)```{language}\n(.*?)```", GUIDE)
    code = code.replace("256", str(N_PAIRS)).replace("meta-llama/Llama-3.1-70B", path)
    return re.sub(r"(node |tp.size[ =])8", r"\g<1>2", code)


def run(script, cwd):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = str(listener.getsockname()[1])
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "OMP_NUM_THREADS": "1",
        # These keep torchrun and gloo on the loopback interface.
        "PET_LOCAL_ADDR": "127.0.0.1",
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = ["timeout", "240", "bash", "-c", script.replace("29500", port)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def saved_sweep_is_right(folder, path):
    expected = causal.patch(causal.load(path), causal.tasks.ioi(N_PAIRS), "head")
    close(numbers(causal.load_result(folder / "heads.nc")), numbers(expected))


def test_the_slurm_script_runs_the_program(path, tmp_path):
    (tmp_path / "study.py").write_text(from_guide("py", path))
    finished = run(SLURM + from_guide("bash", path), tmp_path)
    assert finished.returncode == 0, finished.stderr
    saved_sweep_is_right(tmp_path, path)
    assert list(tmp_path.glob("heads-checkpoint/*.npz"))


@pytest.mark.parametrize("size", ["--tp-size 2", pytest.param("", marks=pytest.mark.full)])
def test_the_command_line_prints_and_writes_once(path, tmp_path, size):
    finished = run(from_guide("sh", path).replace("--tp-size 2", size), tmp_path)
    assert finished.returncode == 0, finished.stderr
    saved_sweep_is_right(tmp_path, path)
    assert finished.stdout.count("Wrote heads.nc") == finished.stdout.count("layer  head") == 1


@pytest.mark.full
def test_the_command_line_writes_one_explorer(path, tmp_path):
    options = f"--model {path} --task ioi --n 8 --refine 5 --html circuit.html"
    finished = run(f"torchrun --nproc-per-node 2 -m -- causal.cli circuit {options}", tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("Wrote circuit.html") == 1 and (tmp_path / "circuit.html").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check gpt2", "does not run under torchrun"),
        pytest.param("patch --task ioi", "required: --model", marks=pytest.mark.full),
        pytest.param(
            "patch --task ioi --model gpt2 --tp-size 3", "multiple of 3", marks=pytest.mark.full
        ),
    ],
)
def test_an_error_is_printed_once(tmp_path, arguments, message):
    finished = run(f"torchrun --nproc-per-node 2 -m -- causal.cli {arguments}", tmp_path)
    assert finished.returncode == 1 and finished.stderr.count(message) == 1, finished.stderr


KILLED = """
import os, signal
import causal

model = causal.load({path!r}, distributed_config={{"tp_size": 2}})


def metric(logits, data):
    if os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    return logits[:, 0]


causal.patch(model, causal.tasks.ioi(2), "head", metric=metric).save("heads.nc")
"""


def test_a_killed_rank_ends_the_job(path, tmp_path):
    (tmp_path / "study.py").write_text(KILLED.format(path=path))
    finished = run("torchrun --nproc-per-node 2 study.py", tmp_path)
    assert finished.returncode == 1  # It would be 124 after a timeout.
    assert re.search(r"rank +: 1 .*\n +exitcode +: -9", finished.stderr)
    assert not (tmp_path / "heads.nc").exists()
