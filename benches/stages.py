"""Measures scoring in stages: replays of real runs that save too often, the first verdict, and the cost to a trainer."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from workload import CONTEXT, write_parts

from daemon import wait, watching

HERE = Path(__file__).parent
HOOK_STATES = ("overfitting", "diverged")

# Trains on so many cores. For each line of seconds that it is given, it prints its steps a second over that time.
TRAINER = """
import os, sys, time, torch
cores = int(sys.argv[1])
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores]); torch.set_num_threads(cores)
model, batch = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(8)]), torch.randn(256, 1024)
for line in sys.stdin:
    start, steps = time.time(), 0
    while time.time() < start + float(line): model(batch).sum().backward(); steps += 1
    print(steps / (time.time() - start), flush=True)
"""


def ask(*command: Any) -> tuple[Any, float]:
    """What a program prints as JSON, and how long it takes."""
    start = time.time()
    printed = subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout
    return json.loads(printed), time.time() - start


def flags(settings: dict[str, Any]) -> list[str]:
    return [word for key, value in settings.items() for word in (f"--{key.replace('_', '-')}", str(value))]


def checkpoints(run: Path) -> list[tuple[int, Path]]:
    return sorted((int(path.name.split("-")[1]), path) for path in run.glob("out/checkpoint-*"))


def save(source: Path, out: Path, limit: int = 2) -> None:
    """As the Trainer does: its state comes last, and then the oldest goes."""
    target = shutil.copytree(source, out / source.name, ignore=lambda *_: ["trainer_state.json"])
    shutil.copy(source / "trainer_state.json", target)
    for _, old in checkpoints(out.parent)[:-limit]:
        shutil.rmtree(old)


def status(options: argparse.Namespace, folder: Path) -> Any:
    return ask(options.stepwatch, "status", "--json", "--state", folder / "state")[0]["runs"][0]


def kept_best(found: Any) -> int | None:
    return next((copy["step"] for copy in found["kept"] if copy["role"] == "best"), None)


def is_settled(found: Any, losses: dict[int, float]) -> bool:
    """Whether the true best is kept and wholly scored, or nothing is left that could put it there."""
    whole = [one["step"] for one in found["checkpoints"] if one["splits"].get("val", {}).get("share") == 1]
    best = min(losses, key=lambda step: losses[step])
    return bool(not found["backlog"] and (kept_best(found) == best and best in whole or not found["part_scored"]))


def replay(options: argparse.Namespace, scratch: Path) -> None:
    print(
        "| run | saves | a whole result | saves in that time | missed | hook, in saves | kept best, over the true one | whole after |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for run in options.paths:
        data, saves = {"val": run / "val.jsonl", "train": run / "train.jsonl"}, checkpoints(run)
        once = [options.stepwatch, "watch", run / "out", "--once", "--json", "--state", run / "whole"]
        truth = ask(*once, *flags(data), "--prompts", "none")[0]["runs"][0]
        losses = {one["step"]: one["splits"]["val"]["loss"] for one in truth["checkpoints"]}
        due = next((one["step"] for one in truth["checkpoints"] if one["verdict"] in HOOK_STATES), None)
        whole = ask(options.stepwatch, "eval", saves[-1][1], "--json", *flags(data))[1]
        for times in options.times:
            folder, fired = Path(tempfile.mkdtemp(dir=scratch)), None
            hook = {"command": ["sh", "-c", "echo $STEPWATCH_STEP > fired"]}
            with watching(options.stepwatch, folder, {"dir": "out", "on_verdict": hook} | data):
                start = time.time()
                for number, (step, source) in enumerate(saves, 1):
                    save(source, folder / "out")
                    time.sleep(max(0, start + number * whole / times - time.time()))
                    if fired is None and (folder / "fired").exists():
                        fired = step
                ended = time.time()
                while not is_settled(found := status(options, folder), losses):
                    time.sleep(0.5)
                settling = time.time() - ended
            if options.logs:
                shutil.copy(folder / "log", options.logs / f"{run.name}-{times}.log")
            scored = {one["step"] for one in found["checkpoints"] if one["state"] == "evaluated"}
            steps = [step for step, _ in saves]
            if fired is None or due is None:
                late = "silent, as with whole results" if fired == due else f"at {fired}, not at {due}"
            else:
                judged = int((folder / "fired").read_text())
                late = f"{steps.index(judged) - steps.index(due):+} ({steps.index(fired) - steps.index(due):+})"
            kept = kept_best(found)
            excess = f"{losses[kept] / min(losses.values()) - 1:+.2%}" if kept else ""
            cells = [
                run.name,
                len(saves),
                f"{whole:.1f} s",
                times,
                len(set(steps) - scored),
                late,
                excess,
                f"{settling:.0f} s",
            ]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


def first(options: argparse.Namespace, scratch: Path) -> None:
    """With `--part N`, a whole result is starting once and scoring an Nth of the sample N times, with no prompts."""
    text = options.text.read_text(encoding="utf-8")
    (scratch / "part").mkdir()
    parts, part = (
        write_parts(scratch, text, 256 << 10),
        write_parts(scratch / "part", text, (256 << 10) // options.part),
    )
    common = {"context": CONTEXT, "device": options.device}
    if options.part > 1:
        parts["prompts"] = part["prompts"] = Path("none")
    print("| model | first verdict | whole result | ratio | `check` says | transformers, losses alone |")
    print("|---|--:|--:|--:|--:|--:|")
    for model in options.paths:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        shutil.copytree(model, folder / "draft", copy_function=os.link)
        (folder / "draft/trainer_state.json").write_text(json.dumps({"global_step": 1, "log_history": []}))
        (folder / "out").mkdir()
        with watching(options.stepwatch, folder, {"dir": "out", "ignore_eos": True} | parts | common) as daemon:
            time.sleep(1)
            start = time.time()
            (folder / "draft").rename(folder / "out/checkpoint-1")
            wait(lambda: daemon.total("evaluated_step"), 0.05)  # noqa: B023
            verdict = time.time() - start
            print(f"{model.name} has its first verdict after {verdict:.1f} s", file=sys.stderr)
        command = [options.stepwatch, "eval", model, "--json", "--ignore-eos", *flags(common)]
        whole = ask(*command, *flags(part))[1]
        if options.part > 1:
            starting = ask(*command, "--prompts", "none")[1]
            whole += (options.part - 1) * (whole - starting)
        check = [options.stepwatch, "check", folder / "out", "--json"]
        said = ask(*check, *flags(parts | common))[0]["runs"][0]
        job = {
            "peer": "transformers",
            "folder": model,
            "dtype": options.peer_dtype,
            "threads": len(os.sched_getaffinity(0)),
        }
        job |= {
            "device": "cpu" if options.device == "cpu" else "cuda",
            "parts": {"val": part["val"], "train": part["train"]},
        }
        peer, seconds = ask(sys.executable, HERE / "peer_torch.py", json.dumps(job, default=str))
        seconds += (options.part - 1) * (peer["val"] + peer["train"])
        estimates = f"{said['first_verdict_seconds']:.1f} s, {said['estimated_seconds']:.0f} s"
        print(
            f"| {model.name} | {verdict:.1f} s | {whole:.0f} s | 1/{whole / verdict:.0f} | {estimates} | {seconds:.0f} s |"
        )
        shutil.rmtree(folder)


def beside(options: argparse.Namespace, scratch: Path) -> None:
    """A trainer alone and beside the daemon, in turn, since a machine's pace drifts. Each turn has one new checkpoint."""
    run, cores = options.paths[0], len(os.sched_getaffinity(0))
    config = {"dir": "out", "val": run / "val.jsonl", "train": run / "train.jsonl"}
    print("| the trainer | slower by, with its standard error | verdicts within the turn |\n|---|--:|--:|")
    for name, used, is_apart in [
        ("fills every core", cores, False),
        ("fills every core, from another terminal", cores, True),
        ("leaves one core idle", cores - 1, True),
    ]:
        folder, losses, verdicts = Path(tempfile.mkdtemp(dir=scratch)), [], 0
        command, pipe = [sys.executable, "-c", TRAINER, str(used)], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=is_apart) as trainer:
            pace(trainer, 1)
            before = pace(trainer, options.seconds)
            for step, source in checkpoints(run)[: options.rounds]:
                with watching(options.stepwatch, folder, config) as daemon:
                    save(source, folder / "out")
                    watched = pace(trainer, options.seconds)
                    verdicts += daemon.total("evaluated_step") == step
                after = pace(trainer, options.seconds)
                losses.append(1 - 2 * watched / (before + after))
                before = after
        error = statistics.stdev(losses) / len(losses) ** 0.5
        print(f"| {name} | {statistics.mean(losses):.1%} ±{error:.1%} | {verdicts} of {len(losses)} |", flush=True)


def pace(trainer: "subprocess.Popen[str]", seconds: float) -> float:
    assert trainer.stdin
    assert trainer.stdout
    print(seconds, file=trainer.stdin, flush=True)
    return float(trainer.stdout.readline())


def main() -> None:
    benchmarks = {"replay": replay, "first": first, "beside": beside}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=benchmarks)
    parser.add_argument("paths", nargs="+", type=lambda path: Path(path).absolute(), help="from runs.py, or shapes.py")
    parser.add_argument("--stepwatch", default="stepwatch")
    parser.add_argument("--times", type=int, nargs="+", default=[5, 10], help="replay: saves in a whole result's time")
    parser.add_argument("--logs", type=Path, help="replay: a folder for the daemon's logs")
    parser.add_argument("--text", type=Path, help="first: a plain text file of at least 400 KB")
    parser.add_argument("--part", type=int, default=1, help=first.__doc__)
    parser.add_argument("--peer-dtype", default="bfloat16", help="first: the type that transformers runs in")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=8, help="beside: the length of a turn")
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.paths[0].parent) as scratch:
        benchmarks[options.what](options, Path(scratch))


if __name__ == "__main__":
    main()
