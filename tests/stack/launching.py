"""The command lines of the launchers, kept on the loopback interface."""

from pathlib import Path

from support import ROOT, free_port

JOBS = Path(__file__).parent / "jobs"
EXAMPLES = ROOT / "examples"


def torchrun():
    return ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]


def accelerate_launch():
    return ["accelerate", "launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]


def deepspeed():
    return ["deepspeed", "--num_gpus=2", f"--master_port={free_port()}"]
