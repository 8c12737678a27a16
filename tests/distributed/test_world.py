"""Joining a job, and saving for it."""

import os
import socket
import sys

import pytest
from support.replicas import RANK, several_ranks, shared_folder

import xpgrad as xg
from xpgrad import distributed
from xpgrad.distributed import process_group
from xpgrad.formats import checkpoint


@pytest.fixture
def unjoined(monkeypatch):
    for name in (
        *process_group.SIZE_VARIABLES,
        *process_group.RANK_VARIABLES,
        process_group.PARENT_VARIABLE,
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(process_group, "_world", None)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    return monkeypatch


def test_a_world_of_one_needs_no_mpi(unjoined):
    distributed.init()
    distributed.barrier()
    assert (distributed.rank(), distributed.world_size(), distributed.local_rank()) == (0, 1, 0)


@pytest.mark.parametrize("variable", ["PMI_SIZE", "SLURM_STEP_NUM_TASKS", "PMIX_RANK"])
def test_a_missing_mpi_gives_the_install_command(variable, unjoined):
    unjoined.setenv(variable, "2")
    with pytest.raises(ImportError, match=r'pip install "xpgrad\[mpi\]".*pip install mpich'):
        distributed.init()


def test_torchrun_is_refused(unjoined):
    unjoined.setenv("TORCHELASTIC_RUN_ID", "none")
    unjoined.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="use mpiexec"):
        distributed.init()


@several_ranks
def test_ranks_share_the_machine(device):
    import threadpoolctl

    hosts = process_group.world().channel.gather("a test", socket.gethostname())
    assert distributed.local_rank() == hosts[:RANK].count(hosts[RANK])
    share = max(1, len(os.sched_getaffinity(0)) // hosts.count(hosts[RANK]))
    assert xg.get_num_threads() <= share
    pools = threadpoolctl.threadpool_info()
    assert [x["num_threads"] <= share for x in pools if "numpy" in x["filepath"]] == [True]
    if device.adapter.name == "cupy":
        assert device == f"cuda:{distributed.local_rank() % xg.cuda.device_count()}"


def test_one_rank_saves_and_all_learn_of_a_failure(tmp_path, monkeypatch):
    folder, writers, save = shared_folder(tmp_path), [], checkpoint.save
    monkeypatch.setattr(checkpoint, "save", lambda *args: writers.append(RANK) or save(*args))
    distributed.save({"rank": RANK}, folder / "run")
    assert writers == [0] * (RANK == 0)
    with pytest.raises(FileNotFoundError, match="missing"):
        distributed.save({}, folder / "missing" / "run")
    with pytest.raises(TypeError, match="of type object"):
        distributed.save([object()], folder / "run")
    assert xg.load(folder / "run") == {"rank": 0}
    assert os.listdir(folder) == ["run"]
