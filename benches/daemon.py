"""Measures the daemon itself: a soak, long and ended runs, answers at scale, and its idle cost."""

import argparse
import itertools
import json
import os
import random
import shutil
import sqlite3
import statistics
import subprocess
import tempfile
import time
import urllib.request
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

EXAMPLE = Path(__file__).parents[1] / "examples/overfit"
RUNS = 20


@dataclass
class Daemon:
    process: subprocess.Popen[bytes]
    address: str

    def get(self, path: str) -> str:
        return str(urllib.request.urlopen(self.address + path).read().decode())

    def total(self, metric: str) -> float:
        return sum(
            float(line.split()[-1])
            for line in self.get("metrics").splitlines()
            if line.startswith(f"stepwatch_{metric}{{")
        )

    def megabytes(self) -> float:
        return int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6

    def peak_megabytes(self) -> float:
        return int(Path(f"/proc/{self.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6

    def cpu_seconds(self) -> float:
        """Of all its threads, past and present, and none of its workers."""
        # This is how Linux numbers a process's CPU clock; Python has no clock_getcpuclockid.
        return time.clock_gettime(~self.process.pid << 3 | 2)


@contextmanager
def watching(binary: str, folder: Path, config: dict[str, Any]) -> Iterator[Daemon]:
    (folder / "watch.yaml").write_text(json.dumps({"listen": "127.0.0.1:0", "state": "state"} | config, default=str))
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen([binary, "watch", "--config", folder / "watch.yaml"], stderr=log) as process,
    ):
        try:
            wait(lambda: "http://" in (folder / "log").read_text())
            yield Daemon(process, "http://" + (folder / "log").read_text().split("http://")[1].split()[0])
        finally:
            process.terminate()


def wait(condition: Callable[[], Any], interval: float = 0.01) -> float:
    start = time.time()
    while not condition():
        assert time.time() < start + 3600
        time.sleep(interval)
    return time.time() - start


def save(run: Path, step: int, last_step: int = 0) -> None:
    """One of the example's checkpoints, under another step, with a few bits of each tensor that are its own."""
    folder = shutil.copytree(
        EXAMPLE / f"run/checkpoint-{22 * (1 + step % 10)}",
        run / f"checkpoint-{step}",
        copy_function=shutil.copyfile,
        ignore=lambda *_: ["trainer_state.json", "model.safetensors"],
    )
    seed = zlib.crc32(run.name.encode())
    noise = random.Random(f"{seed} {step}")
    weights = bytearray((EXAMPLE / f"run/checkpoint-{22 * (1 + step % 10)}/model.safetensors").read_bytes())
    start = 8 + int.from_bytes(weights[:8], "little")
    for name, tensor in json.loads(weights[8:start]).items():
        if name != "__metadata__":
            weights[start + tensor["data_offsets"][1] - 4] ^= noise.randrange(4)
    (folder / "model.safetensors").write_bytes(weights)
    log = [{"step": at, "loss": (1 + seed / 2**32) / at} for at in sorted({1, max(1, step - 1), step})]
    (folder / "trainer_state.json").write_text(
        json.dumps({"global_step": step, "max_steps": last_step, "log_history": log})
    )


def soak(binary: str, folder: Path) -> None:
    """Each round saves one checkpoint in each run, deletes the third last, and scrapes until all are scored."""
    config = {
        "dir": "runs/*",
        "val": EXAMPLE / "val.jsonl",
        "sample_bytes": 2048,
        "prompts": EXAMPLE / "prompts.yaml",
        "max_new_tokens": 4,
    }
    print("| checkpoints | memory | open files | series | ms a checkpoint |\n|--:|--:|--:|--:|--:|")
    with watching(binary, folder, config | {"workers": 2, "threads": 1, "device": "cpu"}) as daemon:
        start = time.time()
        for step in range(1, 251):
            for run in (folder / f"runs/{number}" for number in range(RUNS)):
                save(run, step)
                shutil.rmtree(run / f"checkpoint-{step - 2}", ignore_errors=True)
            wait(lambda wanted=step * RUNS: daemon.total("evaluations_total") >= wanted, 0.25)  # type: ignore[misc]
            if step % 50 == 0:
                series = sum(not line.startswith("#") for line in daemon.get("metrics").splitlines())
                files, each = (
                    len(os.listdir(f"/proc/{daemon.process.pid}/fd")),
                    1000 * (time.time() - start) / (50 * RUNS),
                )
                print(f"| {step * RUNS} | {daemon.megabytes():.0f} MB | {files} | {series} | {each:.0f} |", flush=True)
                start = time.time()
        print(
            "\nFailed attempts:",
            daemon.total("evaluation_failures_total"),
            "never scored:",
            daemon.total("checkpoints_skipped_total"),
        )


def growth(binary: str, folder: Path) -> None:
    """One run that is all there at the start, and one that is saved a checkpoint at a time with rotation."""
    config = {"dir": "out", "val": EXAMPLE / "val.jsonl", "sample_bytes": 1024, "prompts": "none", "device": "cpu"}
    print("| run | checkpoints | time | the daemon's CPU time | its peak memory |\n|---|--:|--:|--:|--:|")
    for is_live, count in itertools.product([False, True], [1000, 10_000]):
        project = Path(tempfile.mkdtemp(dir=folder))
        for step in range(1, 1 if is_live else count + 1):
            save(project / "out", step)
        start = time.time()
        with watching(binary, project, config | {"workers": 2, "threads": 1}) as daemon:
            for step in range(1, count + 1 if is_live else 1):
                save(project / "out", step)
                shutil.rmtree(project / f"out/checkpoint-{step - 20}", ignore_errors=True)
                if step % 10 == 0:
                    wait(lambda wanted=step: daemon.total("evaluations_total") >= wanted, 0.1)  # type: ignore[misc]
            wait(lambda wanted=count: daemon.total("evaluations_total") >= wanted, 0.5)  # type: ignore[misc]
            figures = f"{time.time() - start:.1f} s | {daemon.cpu_seconds():.1f} s | {daemon.peak_megabytes():.0f} MB"
        print(f"| {'live' if is_live else 'backlog'} | {count} | {figures} |", flush=True)
        shutil.rmtree(project)


def ended(binary: str, folder: Path) -> None:
    """Runs of 50 checkpoints finish one after another, and stay under the glob."""
    config = {"dir": "runs/*", "val": EXAMPLE / "val.jsonl", "sample_bytes": 1024, "prompts": "none", "device": "cpu"}
    print("| runs that have ended | memory |\n|--:|--:|")
    with watching(binary, folder, config | {"workers": 2, "threads": 1}) as daemon:
        for number in range(1, 201):
            for step in range(1, 51):
                save(folder / f"runs/{number}", step, last_step=50)
            if number % 5 == 0:
                wait(lambda wanted=50 * number: daemon.total("evaluations_total") >= wanted, 0.5)  # type: ignore[misc]
            if number % 50 == 0:
                time.sleep(15)
                print(f"| {number} | {daemon.megabytes():.0f} MB |", flush=True)


def multiply(database: Path) -> None:
    """Copies the rows of each run's one checkpoint into 1,000, and the generations for the first run."""
    with sqlite3.connect(database) as connection:
        connection.execute(
            "CREATE TEMP TABLE copies AS WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 999) SELECT i FROM n"
        )
        shifted = {
            "checkpoints": "id step",
            "losses": "id checkpoint_id",
            "unit_nats": "loss_id",
            "stages": "id checkpoint_id",
            "slice_nats": "stage_id",
            "generations": "checkpoint_id",
            "trainer_log": "checkpoint_id step",
        }
        for table, keys in shifted.items():
            names = [row[1] for row in connection.execute(f"PRAGMA table_info({table})")]
            values = [f"{name} + 1000 * i" if name in keys.split() else name for name in names]
            only = (
                "WHERE checkpoint_id IN (SELECT id FROM checkpoints WHERE run_id = 1)" if table == "generations" else ""
            )
            connection.execute(f"INSERT INTO {table} SELECT {', '.join(values)} FROM {table}, copies {only}")


def scale(binary: str, folder: Path) -> None:
    (folder / "prompts.txt").write_text("".join(f"On Monday, Mina counted {number}\n" for number in range(100)))
    config = {"dir": "runs/*", "val": EXAMPLE / "val.jsonl", "train": EXAMPLE / "train.jsonl", "prompts": "prompts.txt"}
    for number in range(RUNS):
        save(folder / f"runs/{number}", 1)
    with watching(binary, folder, config) as daemon:
        wait(lambda: daemon.total("evaluations_total") == RUNS, 0.2)
    multiply(folder / "state/stepwatch.db")
    with watching(binary, folder, config) as daemon:
        time.sleep(3)
        commands = [["status"], ["status", "--json"], ["status", "0"], ["samples", "0"], ["compare", "0", "1"]]
        timed: dict[str, Callable[[], Any]] = {
            **{
                " ".join(words): lambda words=words: subprocess.check_output(
                    [binary, *words, "--state", folder / "state"]
                )
                for words in commands
            },  # type: ignore[misc]
            **{
                f"/{path}": lambda path=path: daemon.get(path)
                for path in ["metrics", "", "api/runs", "api/run?name=0", "api/generations?name=0&checkpoint=1001"]
            },  # type: ignore[misc]
        }
        for name, ask in timed.items():
            print(f"| `{name}` | {1000 * statistics.median(wait(ask) for _ in range(9)):.0f} ms |")
        print(f"Memory: {daemon.megabytes():.0f} MB")


def idle(binary: str, folder: Path) -> None:
    with watching(binary, folder, {"dir": "out", "val": EXAMPLE / "val.jsonl"}) as daemon:
        delays = []
        for step in range(1, 11):
            save(folder / "out", step)
            delays.append(
                wait(
                    lambda: any(
                        path.read_text() for path in Path(f"/proc/{daemon.process.pid}/task").glob("*/children")
                    ),
                    0.005,
                )
            )
            wait(lambda wanted=step: daemon.total("evaluations_total") == wanted, 0.1)  # type: ignore[misc]
        time.sleep(2)
        before = daemon.cpu_seconds()
        time.sleep(30)
        print(f"Complete to started: {statistics.median(delays):.2f} s, at worst {max(delays):.2f} s")
        print(f"Idle: {daemon.megabytes():.1f} MB and {(daemon.cpu_seconds() - before) / 30:.3%} of a core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    benchmarks = {"soak": soak, "growth": growth, "ended": ended, "scale": scale, "idle": idle}
    parser.add_argument("what", choices=benchmarks)
    parser.add_argument("--stepwatch", default="stepwatch")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        benchmarks[options.what](options.stepwatch, Path(folder))


if __name__ == "__main__":
    main()
