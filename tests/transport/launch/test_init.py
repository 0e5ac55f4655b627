import os
import shutil
import subprocess
import sys
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from fusedcomm.transport import launchers
from fusedcomm.transport.peers import Peers
from tests.support import ranks

SCRIPT = """
import os, torch, torch.distributed as dist, fusedcomm as fc
device = fc.init()
assert fc.init() == device
total = torch.tensor([dist.get_rank() + 1.0], device=device)
fc.all_reduce(total)
os.write(1, f"rank {dist.get_rank()} has {total.item()}\\n".encode())
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
MPIRUN = ["mpirun", "-n", "2", "--oversubscribe", "--allow-run-as-root", sys.executable]


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param(
            [
                *TORCHRUN,
                "--rdzv-backend=c10d",
                "--rdzv-endpoint=127.0.0.1:0",
                "--local-addr=127.0.0.1",
            ],
            id="torchrun",
        ),
        pytest.param(
            MPIRUN,
            id="mpirun",
            marks=pytest.mark.skipif(not shutil.which("mpirun"), reason="no mpirun"),
        ),
        pytest.param(
            ["mpirun.mpich", "-localhost", "127.0.0.1", "-n", "2", sys.executable],
            id="MPICH",
            marks=pytest.mark.skipif(not shutil.which("mpirun.mpich"), reason="no MPICH"),
        ),
    ],
)
def test_under_a_real_launcher(launcher, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    environment = ranks.environment(CUDA_VISIBLE_DEVICES="")
    done = subprocess.run(
        [*launcher, tmp_path / "job.py"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == ["rank 0 has 3.0", "rank 1 has 3.0"]


def _as_srun(rank, world, job):
    os.environ.update(
        SLURM_PROCID=str(rank),
        SLURM_STEP_NUM_TASKS=str(world),
        SLURM_LOCALID=str(rank),
        SLURM_STEP_NUM_NODES="1",
        SLURM_JOB_ID=job,
    )
    fc.init(backend="gloo", timeout=60)
    return dist.get_rank(), dist.get_world_size()


def test_with_the_variables_of_srun():
    assert ranks.run(2, _as_srun, str(os.getpid()), backend=None) == [(0, 2), (1, 2)]


def _twice(rank, world, port):
    os.environ.update(ranks.launch_variables(rank, world, port))
    kept = []  # As by a model or a closed scheduler. Each keeps the store up, with its old keys.
    for late in 0, 1, 0:
        time.sleep(0.2 * (rank == late))
        fc.init(backend="gloo", timeout=10)
        kept.append(dist.group.WORLD)
        assert len(fc.ragged.all_gather(torch.ones(1))) == world
        dist.destroy_process_group()


def test_again_after_the_group_is_destroyed():
    ranks.run(2, _twice, ranks.free_port(), backend=None)


def test_alone_it_makes_no_group():
    assert fc.init().type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert not dist.is_initialized()


def test_a_slurm_batch_script_is_alone():
    assert launchers.find_launch({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) is None


def test_the_innermost_launcher_wins():
    variables = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "0"}
    variables |= {"RANK": "11", "WORLD_SIZE": "16", "LOCAL_RANK": "3"}
    assert launchers.find_launch(variables) == (11, 16, 3, None)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("a", "a"),
        ("gpu[03-05,09]-x,login1", "gpu03-x"),
        ("n1,n[2-3]", "n1"),
        ("r[1-2]n[07,9]", "r1n07"),
    ],
)
def test_rank_0_is_on_the_first_slurm_node(nodes, first):
    place = launchers.Launch(1, 4, 1, None)
    assert launchers.find_meeting_point({"SLURM_STEP_NODELIST": nodes}, place)[0] == first


def test_unusable_variables_are_named():
    with pytest.raises(fc.FusedCommError, match="set MASTER_ADDR"):
        launchers.find_meeting_point({}, launchers.Launch(1, 4, 1, 2))
    with pytest.raises(fc.InputError, match="WORLD_SIZE: expected a whole number, got 'two'"):
        launchers.find_launch({"RANK": "0", "WORLD_SIZE": "two"})
    with pytest.raises(fc.InputError, match="RANK: expected 0 to 1"):
        launchers.find_launch({"RANK": "2", "WORLD_SIZE": "2"})


def test_it_picks_the_local_gpu_and_nccl():
    cuda = mock.Mock(**{"current_device.return_value": 0, "device_count.return_value": 4})
    variables = {"RANK": "6", "WORLD_SIZE": "8", "LOCAL_RANK": "2", "MASTER_ADDR": "127.0.0.1"}
    with (
        mock.patch.dict(os.environ, variables, LOCAL_WORLD_SIZE="4"),
        mock.patch.object(torch, "cuda", cuda),
        mock.patch.object(dist, "is_nccl_available", lambda: True),
        mock.patch.object(dist, "init_process_group") as start,
    ):
        assert fc.init() == torch.device("cuda", 2)
        os.environ["LOCAL_WORLD_SIZE"] = "8"
        with pytest.raises(fc.FusedCommError, match="8 ranks on this machine share 4 GPU"):
            fc.init()
    cuda.set_device.assert_called_with(2)
    start.assert_called_once_with(
        "cpu:gloo,cuda:nccl",
        store=None,
        rank=6,
        world_size=8,
        timeout=timedelta(minutes=10),
        device_id=torch.device("cuda", 2),
    )


def _bound(rank, world):
    cuda = mock.Mock(**{"current_device.return_value": 0, "device_count.return_value": 4})
    dist.group.WORLD.bound_device_id = bound = torch.device("cuda", 3)
    with mock.patch.dict(os.environ, LOCAL_RANK="0"), mock.patch.object(torch, "cuda", cuda):
        assert Peers.of(None).compute_device() == bound
        assert fc.init() == bound
    cuda.set_device.assert_called_once_with(bound)


def test_a_group_that_is_bound_to_a_gpu_decides_the_device():
    ranks.run(1, _bound)
