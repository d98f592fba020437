"""Runs jobs side by side, each in a process of its own with one thread."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path

from benchmark_suite.jobs import Job, Record
from diffpolicy.utils.console import log, progress

LOG = "log.txt"
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "LP_NUM_THREADS"), "1")
SECONDS_BETWEEN_UPDATES = 5


def run_jobs(jobs: Sequence[Job], at_once: int, on_finished: Callable[[], object]) -> list[Job]:
    """In their order, as far as they are ready. Returns those that failed; the jobs that need them are left out."""
    waiting, failed = list(jobs), list[Job]()
    unfinished = {job.folder for job in jobs}
    running: dict[Future[int], Job] = {}
    with ThreadPoolExecutor(at_once) as pool, progress("Jobs", len(jobs)) as advance:
        while True:
            for job in [job for job in waiting if job.after not in unfinished][: at_once - len(running)]:
                waiting.remove(job)
                job.record.write(job.folder)
                log.info(f"Started   {job.record.command} in {job.folder}")
                running[pool.submit(_run, job.folder)] = job
            if not running:
                return failed
            for future in wait(running, SECONDS_BETWEEN_UPDATES, FIRST_COMPLETED).done:
                job = running.pop(future)
                if future.result():
                    failed.append(job)
                    log.warning(f"{job.record.command} failed; see {job.folder / LOG}. {_last_line(job)}")
                else:
                    unfinished.remove(job.folder)
                    minutes = Record.read(job.folder).cpu_seconds / 60
                    log.info(f"Finished  {job.record.command} in {job.folder}, after {minutes:.1f} CPU-minutes")
                    on_finished()
                advance()
            advance(0, "; ".join(f"{job.record.row}: {_last_line(job)[:40]}" for job in running.values()))


def _run(folder: Path) -> int:
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = os.environ | ONE_THREAD | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    with (folder / LOG).open("a") as file:
        command = [sys.executable, "-m", "benchmark_suite.worker", str(folder)]
        return subprocess.run(command, stdout=file, stderr=subprocess.STDOUT, env=variables).returncode


def _last_line(job: Job) -> str:
    path = job.folder / LOG
    return path.read_text(errors="replace").strip().rpartition("\n")[2] if path.exists() else ""
