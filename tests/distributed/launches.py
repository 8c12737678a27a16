"""Real ranks on loopback: `make mpi-check`. They run this folder's tests, and jobs that fail."""

import inspect
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import xpgrad as xg

HERE = Path(__file__).parent
LOOPBACK = ["-hosts", "127.0.0.1", "-iface", "lo", "-launcher", "fork"]
MPIEXEC = shlex.split(os.environ.get("XPGRAD_MPIEXEC", ""))  # two_hosts.sh sets another launcher
MPIEXEC = MPIEXEC or [Path(sys.executable).with_name("mpiexec"), *LOOPBACK]
# Between hosts, the message depends on who notices the killed rank first.
KILLED = "" if "XPGRAD_MPIEXEC" in os.environ else r"Killed \(signal 9\)"
START = """
import os, signal, sys, time
import xpgrad as xg
from xpgrad import distributed, nn, optim
LAUNCHED_AS = int(os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK", 0)))
"""
# Each rank gets its own temporary folder. In pytest's shared one, all ranks would delete the
# folders of earlier runs at the same moment, and the rank that loses that race fails.
PYTEST = """
import sys, tempfile, pytest
sys.exit(pytest.main(["--basetemp", tempfile.mkdtemp(dir=sys.argv[1]), *sys.argv[2:]]))
"""


def launch(ranks, *arguments, seconds=30, **options):
    """With 0 ranks, there is no launcher."""
    mpiexec = [*MPIEXEC, "-n", str(ranks)]
    command = [*mpiexec * bool(ranks), sys.executable, *arguments]
    environment = os.environ | {"MPIEXEC_TIMEOUT": str(seconds + 10)}
    return subprocess.run(
        command, capture_output=True, text=True, env=environment, timeout=seconds, **options
    )


def output(job):
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout


@pytest.fixture
def run(tmp_path):
    def run(ranks, *parts):
        (tmp_path / "job.py").write_text(START + "\n".join(map(textwrap.dedent, parts)))
        return launch(ranks, "job.py", cwd=tmp_path)

    return run


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, []),
        (3, ["-k", "not strict"]),
        (2, ["--device", "emulated", "-k", "cuda"]),
        # The emulator has two GPUs, so three ranks go by way of the host.
        (3, ["--device", "emulated", "-k", "cuda and (values or weights)", "-Wignore:GPU arrays"]),
    ],
    ids=["2", "3", "nccl", "shared-GPU"],
)
def test_the_suite(ranks, options, tmp_path):
    command = ["-c", PYTEST, tmp_path, "-qx", "-pno:cacheprovider", HERE, *options]
    assert output(launch(ranks, *command, seconds=240)).count(" passed") == ranks


def test_the_mock_of_nccl_has_cupys_names_and_signatures():
    from cupy.cuda import nccl as real
    from emulator import nccl

    for name in [name for name in vars(nccl) if name.startswith("NCCL_") or name == "available"]:
        assert getattr(nccl, name) == getattr(real, name)
    assert real.get_unique_id.__doc__.startswith("get_unique_id()")
    for name in ("groupStart", "groupEnd"):
        assert getattr(real, name).__doc__.startswith(f"{name}()")
    for name in (
        "allReduce",
        "broadcast",
        "reduceScatter",
        "allGather",
        "send",
        "recv",
        "__init__",
    ):
        theirs = (
            real.NcclCommunicator if name == "__init__" else getattr(real.NcclCommunicator, name)
        )
        declared = re.search(r"\((.*)\)", theirs.__doc__)[1].split(", ")
        ours = list(inspect.signature(getattr(nccl.NcclCommunicator, name)).parameters)[1:]
        assert ours == [x.split()[-1] for x in declared if x != "self" and "=" not in x]


TRAINING = """
    distributed.init()
    model = distributed.DistributedDataParallel(nn.Linear(300, 300))
    distributed.init(timeout=TIMEOUT)
    for step in range(5):
        model(xg.ones(300)).sum().backward()
        distributed.save({"step": step, "model": model.state_dict()}, "run")
        if step == 2 and distributed.rank() == 1:
            FAULT
"""


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise KeyError('on purpose')", r"KeyError: 'on purpose'\nRank 1 of 3 ends the job"),
        ("os.kill(os.getpid(), signal.SIGKILL)", KILLED),
        ("sys.exit('on purpose')", "on purpose"),
        ("os._exit(3)", ""),
        ("break", r"ranks 0, 2 came to backward\(\).* rank 1 came to the end of its script"),
        ("time.sleep(100)", r"TimeoutError: Rank [02] has waited 2 s .* backward\(\)"),
    ],
)
def test_a_fault_ends_the_job_and_leaves_the_checkpoint(fault, message, run, tmp_path):
    timeout = "2" if "sleep" in fault else "100"
    job = run(3, TRAINING.replace("FAULT", fault).replace("TIMEOUT", timeout))
    assert job.returncode != 0
    assert re.search(message, job.stdout + job.stderr), job.stderr
    assert xg.load(tmp_path / "run")["step"] == 2


def test_a_rank_that_fails_before_it_joins(run):
    job = run(2, "assert LAUNCHED_AS == 0, 'on purpose'", "distributed.barrier()")
    assert job.returncode != 0 and "on purpose" in job.stderr


def test_a_rank_that_never_joins(run):
    job = run(2, "if LAUNCHED_AS == 0: distributed.init(timeout=1)")
    assert job.returncode != 0 and "Timeout (0:00:01)" in job.stderr


def test_another_librarys_launcher(run):
    job = run(1, "os.environ['OMPI_COMM_WORLD_SIZE'] = '4'", "distributed.init()")
    assert "started 4 processes, but MPI sees only this one" in job.stderr


RESUMING = """
    distributed.init()

    class Points:
        def __len__(self):
            return 36

        def __getitem__(self, i):
            assert distributed.world_size() == max(RANKS, 1)
            return xg.sin(xg.arange(3.0) + i)

    def main():
        xg.manual_seed(distributed.rank())
        model = distributed.DistributedDataParallel(nn.Linear(3, 5).double())
        optimizer = distributed.ShardedOptimizer(optim.AdamW, model.parameters(), lr=0.1)
        sampler = distributed.DistributedSampler(Points())
        workers = {"num_workers": 1, "multiprocessing_context": "spawn"}
        loader = xg.data.DataLoader(
            Points(), 6 // distributed.world_size(), sampler=sampler,
            **(workers if distributed.world_size() == 2 else {}),
        )
        parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
        if os.path.exists(PATH):
            saved = xg.load(PATH)
            step = saved.pop("step")
            for name, state in saved.items():
                parts[name].load_state_dict(state)
        for epoch in range(sampler.epoch, 9):
            sampler.set_epoch(epoch)
            for x in loader:
                optimizer.zero_grad()
                xg.cos(model(x)).mean().backward()
                optimizer.step()
                if (step := step + 1) == STOP:
                    states = {name: part.state_dict() for name, part in parts.items()}
                    return distributed.save(states | {"step": step}, PATH)

    if __name__ == "__main__":
        main()
"""


def test_a_checkpoint_resumes_on_any_number_of_ranks(run, tmp_path):
    output(run(0, "RANKS, PATH, STOP = 0, 'unbroken', 13", RESUMING))
    for ranks, stop in ((2, 2), (3, 6), (0, 8), (3, 13)):
        output(run(ranks, f"RANKS, PATH, STOP = {ranks}, 'resumed', {stop}", RESUMING))
    unbroken, resumed = (xg.load(tmp_path / name) for name in ("unbroken", "resumed"))
    model = xg.nn.Linear(3, 5).double()
    model.load_state_dict(resumed["model"])
    xg.optim.AdamW(model.parameters()).load_state_dict(resumed["optimizer"])
    np.testing.assert_allclose(model.weight.numpy(), unbroken["model"]["weight"].numpy(), 1e-9)


def test_char_gpt_learns_what_one_process_does():
    small = ["--width=16", "--heads=2", "--layers=1", "--context=8", "--steps=50", "--samples=1"]
    command = [HERE.parents[1] / "examples/char_gpt.py", __file__, *small, "--length=9"]
    alone, three = (output(launch(ranks, *command)) for ranks in (0, 3))
    losses = [list(map(float, re.findall(r"loss (\d\S+)", text))) for text in (alone, three)]
    assert len(losses[0]) == 2 and losses[1] == pytest.approx(losses[0], abs=2e-3)
    assert three.count("--- sample") == three.count(" parameters\n") == 1


def test_the_recommender_resumes_on_other_ranks_and_learns_what_one_process_does(tmp_path):
    def train(ranks, steps, name):
        script = HERE.parents[1] / "examples/recommender.py"
        options = ["--users=101", "--items=50", "--batch=500", f"--steps={steps}"]
        text = output(launch(ranks, script, *options, f"--checkpoint={tmp_path / name}"))
        return float(text.split()[-1])

    train(2, 20, "resumed")
    assert train(3, 40, "resumed") == pytest.approx(loss := train(0, 40, "alone"), abs=2e-3)
    assert loss < 0.35


def test_no_rank_holds_the_whole_table_and_a_killed_save_leaves_the_old_file(run, tmp_path):
    script = """
        import re
        from xpgrad.distributed import checkpoint

        def peak():
            return 1024 * int(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0])

        small = distributed.ShardedEmbedding(9, 64)
        distributed.save(small.state_dict(), "run")
        before, table = peak(), nn.utils.skip_init(distributed.ShardedEmbedding, 2**19, 64)
        distributed.save(table.state_dict(), "run")
        saved = xg.load("run")
        assert peak() - before < 2**26, "half the table; its unwritten zeros take no memory"
        if distributed.rank() == 1:
            checkpoint._on_host = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        print("saving again", flush=True)
        distributed.save(small.state_dict(), "run")
    """
    job = run(2, script)
    assert job.returncode != 0 and "saving again" in job.stdout, job.stderr
    assert xg.load(tmp_path / "run", mmap=True)["weight"].shape == (2**19, 64)
