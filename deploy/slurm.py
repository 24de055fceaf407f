"""Runs a Dask scheduler here and its workers as Slurm jobs, with TLS, until it is interrupted."""

import argparse
import os
import shlex
import signal
from contextlib import suppress
from pathlib import Path

import dask.config
from dask_jobqueue import SLURMCluster


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--interface", required=True, help="of the nodes' own network, such as ib0")
    parser.add_argument("--port", type=int, default=8786, help="the scheduler's")
    parser.add_argument("--jobs", type=int, default=2, help="how many to submit")
    parser.add_argument("--cores", type=int, default=8, help="for each job")
    parser.add_argument("--memory", default="16GiB", help="for each job")
    parser.add_argument("--walltime", default="08:00:00", help="for each job")
    parser.add_argument("--queue", help="Slurm's partition")
    parser.add_argument("--account", help="Slurm's account")
    parser.add_argument("--gpu", action="store_true", help="give each job one GPU")
    arguments = parser.parse_args()
    if "DASK_CONFIG" not in os.environ or not dask.config.get("distributed.comm.tls.worker.cert"):
        parser.error("set DASK_CONFIG to the file that make-certificates.sh wrote")
    certificates = Path(os.environ["DASK_CONFIG"]).absolute()

    # The workers' HTTP ports and the dashboard have no login.
    worker_options = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    cluster = SLURMCluster(
        job_name="voxmill",
        queue=arguments.queue,
        account=arguments.account,
        walltime=arguments.walltime,
        cores=arguments.cores,
        memory=arguments.memory,
        processes=1 if arguments.gpu else None,
        interface=arguments.interface,
        protocol="tls://",
        scheduler_options={"port": arguments.port, "dashboard_address": "127.0.0.1:8787"},
        # Others can read a job's script and command line, so they only name the key's file.
        job_script_prologue=[f"export DASK_CONFIG={shlex.quote(str(certificates))}"],
        job_extra_directives=["--gres=gpu:1"] if arguments.gpu else [],
        worker_extra_args=worker_options + (["--resources", "GPU=1"] if arguments.gpu else []),
    )
    # Leaving the block cancels the jobs, which would otherwise hold their nodes.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    with cluster, suppress(KeyboardInterrupt):
        cluster.scale(jobs=arguments.jobs)
        print(f"--scheduler {cluster.scheduler_address}", flush=True)
        while True:
            signal.pause()


if __name__ == "__main__":
    main()
