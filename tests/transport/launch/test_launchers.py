"""Where ranks meet, by the variables that launchers really set, and under the launchers."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import fusedcomm as fc
from fusedcomm.training.autotune import costs
from fusedcomm.transport import launchers
from tests.support import ranks

HERE = Path(__file__).parent
RECORDED = {
    name: [dict(word.split("=", 1) for word in line.split()) for line in lines]
    for name, *lines in map(str.splitlines, (HERE / "launches.txt").read_text().split("\n\n")[1:])
}
JOBS = [name for name in RECORDED if name != "batch"]
LOCAL_RANKS = {"srun two nodes": [0, 1, 0], "srun pmi2": [0, 1, 2, 0]}
LOCAL_RANKS |= {"srun gpus per task one a node": [0, 0]}
AT_NODE_1 = {*LOCAL_RANKS, "mpich in batch", "srun in batch", "torchrun under srun"}


def _meeting_points(name, **more):
    return {
        launchers.find_meeting_point(variables | more, launchers.find_launch(variables))
        for variables in RECORDED[name]
    }


@pytest.mark.parametrize("name", JOBS)
def test_each_rank_finds_its_place(name):
    found = [launchers.find_launch(variables) for variables in RECORDED[name]]
    world = len(found)
    assert [each[:2] for each in found] == [(rank, world) for rank in range(world)]
    assert [each.local_rank for each in found] == LOCAL_RANKS.get(name, [0, 1] * (world // 2))


def test_a_batch_script_is_alone():
    assert launchers.find_launch(RECORDED["batch"][0]) is None


@pytest.mark.parametrize("name", JOBS)
def test_all_ranks_of_a_job_choose_one_port(name):
    assert len(_meeting_points(name, MASTER_ADDR="node1")) == 1


@pytest.mark.parametrize("name", [name for name in JOBS if name != "openmpi in batch"])
def test_rank_0_is_found(name):
    [(address, _)] = _meeting_points(name)
    assert address == ("node1" if name in AT_NODE_1 else "127.0.0.1")


def test_open_mpi_on_two_nodes_asks_for_the_address_on_both():
    for variables in RECORDED["openmpi in batch"]:
        with pytest.raises(fc.FusedCommError, match="set MASTER_ADDR"):
            launchers.find_meeting_point(variables, launchers.find_launch(variables))


def test_jobs_have_ports_of_their_own():
    ports = {_meeting_points(name, MASTER_ADDR="node1").pop()[1] for name in JOBS}
    assert len(ports) == len(JOBS)


@pytest.mark.parametrize("name", RECORDED)
def test_gpus_that_srun_hides_are_noticed(name):
    hidden = name in ("srun gpus per task", "srun gpus per task in batch")
    assert {launchers.hides_gpus(variables) for variables in RECORDED[name]} == {hidden}


# It leaves torch out, which would take seconds to import on each rank.
REPORT = """
import os, sys, types
for name in "fusedcomm", "fusedcomm.transport":
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [os.path.join(sys.argv[1], *name.split("."))]
from fusedcomm.transport.launchers import find_launch, find_meeting_point
launch = find_launch(os.environ)
address, port = find_meeting_point(os.environ, launch)
os.write(1, f"{sys.argv[2]} {launch.rank} {launch.world} {address} {port}\\n".encode())
"""
OPEN_MPI = "mpirun.openmpi --allow-run-as-root --bind-to none --mca oob_tcp_if_include lo"


def _reporter(folder):
    (folder / "report.py").write_text(REPORT)
    return shlex.join([sys.executable, str(folder / "report.py"), str(ranks.ROOT)])


def _run(*command):
    environment = {k: v for k, v in ranks.environment().items() if not k.startswith("SLURM")}
    done = subprocess.run(
        command, env=environment, input="", capture_output=True, text=True, timeout=180
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _jobs(output):
    """Each job's world size, address and port, on which its ranks must agree."""
    jobs = {}
    for job, rank, world, address, port in map(str.split, output.splitlines()):
        jobs.setdefault(job, {})[int(rank)] = int(world), address, port
    for told in jobs.values():
        assert told == dict.fromkeys(range(told[0][0]), told[0])
    return {job: told[0] for job, told in jobs.items()}


@pytest.mark.skipif(not shutil.which("mpirun.mpich"), reason="no MPICH")
def test_mpich_jobs_differ_in_port_even_behind_a_wrapper(tmp_path):
    report = _reporter(tmp_path)
    mpirun = ["mpirun.mpich", "-localhost", "127.0.0.1", "-n", "2"]
    wrapped = ([*mpirun, "sh", "-c", f"{report} {job}; true"] for job in "abc")
    jobs = _jobs("".join(_run(*command) for command in wrapped))
    assert len(jobs) == 3
    assert len({port for _, _, port in jobs.values()}) > 1  # Two may meet by chance.


def _can_make_a_cluster():
    tools = "slurmctld", "slurmd", "sbatch", "unshare", "ip", "mpirun.mpich", "mpirun.openmpi"
    if not all(map(shutil.which, tools)) or os.geteuid():
        return False
    trial = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "true"]
    return subprocess.run(trial, capture_output=True, timeout=30).returncode == 0


JOIN = """
import os, torch, torch.distributed as dist, fusedcomm as fc
fc.init(backend="gloo", timeout=120)
fc.all_reduce(total := torch.ones(1))
os.write(1, f"joined {dist.get_rank()} {int(total)} - -\\n".encode())
"""


def test_in_a_real_slurm_job_on_two_nodes(tmp_path):
    if not _can_make_a_cluster():
        pytest.skip("it needs Slurm, both MPIs, and the right to make namespaces")
    report, log = _reporter(tmp_path), tmp_path / "job.out"
    script = f"""set -e
        srun {report} srun
        srun --mpi=pmi2 {report} pmi2
        mpirun.mpich -n 4 {report} mpich
        {OPEN_MPI} -n 4 -x MASTER_ADDR=node1 {report} openmpi
        srun -n 2 --ntasks-per-node=1 {shlex.join([sys.executable, "-c", JOIN])}"""
    batch = [
        "sbatch",
        "--wait",
        "-N2",
        "--ntasks-per-node=2",
        "-o",
        log,
        "-e",
        tmp_path / "job.err",
    ]
    _run(HERE / "cluster.sh", tmp_path, *batch, "--wrap", script)
    found = {job: told[:2] for job, told in _jobs(log.read_text()).items()}
    expected = dict.fromkeys(["srun", "pmi2", "mpich", "openmpi"], (4, "node1"))
    assert found == expected | {"joined": (2, "-")}


@pytest.mark.parametrize("size", ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"])
def test_the_planner_counts_the_ranks_that_share_a_machine_under_any_launcher(size):
    names = (
        ("RANK", "WORLD_SIZE")
        if size[0] == "L"
        else ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    )
    with (
        mock.patch.object(os, "sched_getaffinity", lambda _: range(8), create=True),
        mock.patch("torch.get_num_threads", lambda: 2),
    ):
        for here, shared in ("2", False), ("4", True):
            with mock.patch.dict(os.environ, {names[0]: "0", names[1]: "64", size: here}):
                assert costs._shares_cores(64) == shared
