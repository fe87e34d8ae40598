"""On one NVIDIA card: stepwatch's speed beside transformers, and what `device: auto` does beside another process."""

import argparse
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shapes import write_random
from workload import CONTEXT, write_parts, write_texts

HERE = Path(__file__).parent
KIB = 1024

# Stands for a trainer: takes so many GiB, or with "all" nearly all that the empty card had, and holds them.
HOLDER = """
import sys, time, torch
print("imported", flush=True)
sys.stdin.readline()
size = (int(sys.argv[2]) - 1536) << 20 if sys.argv[1] == "all" else int(float(sys.argv[1]) * 2**30)
try:
    held = torch.zeros(size, dtype=torch.uint8, device="cuda")
    print("holding", flush=True)
except torch.OutOfMemoryError:
    print("out of memory", flush=True)
time.sleep(3600)
"""


def card(field: str) -> str:
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", "--id=0"]
    return subprocess.run(query, capture_output=True, text=True, check=True).stdout.strip()


@dataclass
class Run:
    seconds: float
    card_mib: int
    printed: dict[str, Any]


def measure(command: list[Any], **environment: str) -> Run:
    """The card's memory is read a few times a second, so a brief peak may be missed."""
    readings, ended = [0], threading.Event()

    def read() -> None:
        while not ended.wait(0.1):
            readings.append(int(card("memory.used")))

    threading.Thread(target=read, daemon=True).start()
    start = time.time()
    done = subprocess.run(
        list(map(str, command)), env=os.environ | environment, capture_output=True, text=True, check=False
    )
    ended.set()
    if done.returncode:
        raise RuntimeError(done.stderr[-1000:])
    return Run(time.time() - start, max(readings), json.loads(done.stdout.splitlines()[-1]))


class Holder:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        assert process.stdin
        assert process.stdout
        self.input, self.output = process.stdin, process.stdout
        self.output.readline()

    def take(self) -> str:
        print(file=self.input, flush=True)
        return self.output.readline().strip()


@contextmanager
def holder(size: str) -> Iterator[Holder]:
    command = [sys.executable, "-c", HOLDER, size, card("memory.free")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Holder(process)
        finally:
            process.kill()


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, work = options, options.work
        text = options.text.read_text(encoding="utf-8")
        self.parts = write_parts(work, text, options.sample_kib * KIB)
        self.short = write_texts(work / "short.jsonl", text, 4 * KIB, KIB)

    def model(self, name: str) -> Path:
        folder: Path = (self.options.work / name).absolute()
        if not folder.exists():
            write_random(name, folder, self.options.tokenizer)
        return folder

    def command(self, model: Path, parts: dict[str, Path], device: str) -> list[Any]:
        flags = [word for part, path in ({"prompts": "none"} | parts).items() for word in (f"--{part}", path)]
        settings = f"--json --device {device} --context {CONTEXT} --ignore-eos"
        return [self.options.stepwatch, "eval", model, *flags, *settings.split()]

    def speed(self, name: str) -> None:
        model = self.model(name)
        first = measure(self.command(model, self.parts, "gpu"))
        ours = measure(self.command(model, self.parts, "gpu"))
        losses = measure(self.command(model, {part: self.parts[part] for part in ("val", "train")}, "gpu"))
        print(f"| {name} | stepwatch, first run | {first.seconds:.1f} s | | | {first.card_mib} MiB | |")
        alone = f"{losses.seconds:.1f} s | {ours.seconds - losses.seconds:.1f} s"
        print(f"| {name} | stepwatch | {ours.seconds:.1f} s | {alone} | {ours.card_mib} MiB | |", flush=True)
        for dtype in ("float32", "bfloat16"):
            job = {"peer": "transformers", "folder": model, "dtype": dtype, "threads": 8, "device": "cuda"}
            peer = measure(
                [sys.executable, HERE / "peer_torch.py", json.dumps(job | {"parts": self.parts}, default=str)]
            )
            theirs, figures = peer.printed, ours.printed["splits"]["val"]
            differs = theirs["val_nats"] / figures["tokens"] / figures["loss"] - 1
            alone = f"{theirs['val'] + theirs['train']:.1f} s | {theirs['prompts']:.1f} s"
            row = f"{peer.seconds:.1f} s | {alone} | {peer.card_mib} MiB | {differs:.0e}"
            print(f"| {name} | transformers, {dtype} | {row} |", flush=True)

    def sharing(self, name: str) -> None:
        model = self.model(name)

        def say(case: str, **environment: str) -> None:
            found = measure(self.command(model, {"val": self.short}, "auto"), **environment).printed
            print(f"| {case} | {found['device']}, since {found['device_reason']} |", flush=True)

        say("an idle card")
        say("an idle card, with CUDA_VISIBLE_DEVICES empty", CUDA_VISIBLE_DEVICES="")
        for size in ("0.01", "20"):
            with holder(size) as trainer:
                trainer.take()
                say(f"another process holds {size} GiB")
        for size in ("20", "all"):
            with holder(size) as trainer:
                self.interrupt(model, trainer, size)

    def interrupt(self, model: Path, trainer: Holder, size: str) -> None:
        command = list(map(str, self.command(model, self.parts, "auto")))
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as ours:
            while int(card("memory.used")) < 2048 and ours.poll() is None:
                time.sleep(0.05)
            start, outcome = time.time(), trainer.take()
            seconds = time.time() - start
            time.sleep(2)
            ours.kill()
            said = ours.communicate()[1].strip()
        print(f"| a process asks for {size} GiB during the work | it: {outcome} after {seconds:.1f} s; we: {said} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a plain text file of at least 400 KB")
    parser.add_argument("--stepwatch", default="stepwatch")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="GPT-2's, by name or as a folder")
    parser.add_argument("--work", type=Path, default=Path("target/bench-gpu"))
    parser.add_argument("--models", nargs="+", default=["qwen-0.5b", "qwen-3b"], help="also llama-8b")
    parser.add_argument("--rows", nargs="+", default=["sharing", "speed"])
    parser.add_argument("--sample-kib", type=int, default=256)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    bench = Bench(options)
    print(card("name,driver_version"))
    if "sharing" in options.rows:
        print("\n| case | `device: auto` |\n|---|---|")
        bench.sharing(options.models[0])
    if "speed" in options.rows:
        print("\n| model | program | start to exit | losses | prompts | card's memory | loss differs by |")
        print("|---|---|--:|--:|--:|--:|--:|")
        for name in options.models:
            bench.speed(name)


if __name__ == "__main__":
    main()
