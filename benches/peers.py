"""Times stepwatch beside transformers, lm_eval and llama.cpp, in turn and on the same work, and prints the table."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
from transformers import GPT2Tokenizer
from workload import CONTEXT, NEW_TOKENS, PROMPTS, read_texts, windows, write_prompts, write_texts

HERE = Path(__file__).parent
KIB = 1024
IN_F32 = "transformers f32"


@dataclass
class Run:
    seconds: float
    after_imports: float
    peak_bytes: int
    printed: dict[str, Any]


def measure(command: list[Any], given: str = "") -> Run:
    """The peak is that of the largest process. GNU time reports it, since a child of ours would inherit our own."""
    start = time.time()
    done = subprocess.run(
        ["time", "-f", "%M", *map(str, command)], input=given, capture_output=True, text=True, check=False
    )
    end = time.time()
    if done.returncode:
        sys.exit(done.stderr)
    printed = json.loads(done.stdout.splitlines()[-1])
    return Run(end - start, end - (printed.get("imported_at") or start), int(done.stderr.split()[-1]) * KIB, printed)


def best_rate(work: Callable[[], Any], amount: float) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return amount / min(once() for _ in range(6))


class Machine:
    """The limits: the best large multiply of any library here, and the rate of reading memory."""

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)
        square, long = torch.randn(2048, 2048), torch.ones(2**28)
        short = square[:1024].bfloat16()
        in_torch = best_rate(lambda: square @ square, 2 * 2048**3)
        in_bf16 = best_rate(lambda: short @ short.T, 2 * 1024**2 * 2048)
        in_numpy = best_rate(lambda: numpy.matmul(square.numpy(), square.numpy()), 2 * 2048**3)
        self.flops, self.dtype = max(in_torch, in_bf16, in_numpy), "bfloat16" if in_bf16 > in_torch else "float32"
        self.bandwidth = best_rate(long.sum, 4 * 2**28)
        pairs = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        fields = {key.strip(): value.strip() for key, _, value in pairs}
        vectors = [
            flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in fields.get("flags", "").split()
        ]
        self.name = (
            f"{fields.get('model name')} (family {fields.get('cpu family')}; {', '.join(vectors)}), {threads} threads"
        )


class Bench:
    def __init__(self, options: argparse.Namespace, machine: Machine, name: str) -> None:
        self.options, self.machine, self.name, self.folder = options, machine, name, options.work / name
        if not (self.folder / "sizes.json").exists():
            subprocess.run([sys.executable, HERE / "models.py", name, self.folder], check=True, capture_output=True)
        self.sizes = json.loads((self.folder / "sizes.json").read_text())
        self.tokenizer = GPT2Tokenizer.from_pretrained(self.folder / "hf")

    def tokenized(self, part: str, path: Path) -> list[tuple[list[int], int]]:
        return windows(self.tokenizer, path.read_text().splitlines() if part == "prompts" else read_texts(path))

    def least_seconds(self, parts: dict[str, Path]) -> float:
        """The time at the machine's limit. Generation is bound by arithmetic or by reading the weights, whichever is slower."""
        experts, share, head, seconds = self.sizes["experts"], self.sizes["chosen_share"], self.sizes["head"], 0.0
        layers = self.sizes["layers"] + share * experts
        for part, path in parts.items():
            for tokens, scored in self.tokenized(part, path):
                length, outputs = len(tokens) - 1, 1 if part == "prompts" else scored
                seconds += (
                    2 * (length * layers + outputs * head + length**2 * self.sizes["attention"]) / self.machine.flops
                )
            if part == "prompts":
                met = self.sizes["layers"] + experts * (1 - (1 - share) ** PROMPTS) + head
                multiplying = 2 * PROMPTS * (layers + head) / self.machine.flops
                seconds += (NEW_TOKENS - 1) * max(multiplying, met * self.sizes["width"] / self.machine.bandwidth)
        return seconds

    def stepwatch(self, parts: dict[str, Path], *more: str) -> Run:
        checkpoint = self.folder / "own" if (self.folder / "own").exists() else self.folder / "hf"
        flags = [word for part, path in ({"prompts": "none"} | parts).items() for word in (f"--{part}", path)]
        settings = (
            f"--json --device {self.options.device} --threads {self.options.threads} --context {CONTEXT} --ignore-eos"
        )
        return measure([self.options.stepwatch, "eval", checkpoint, *flags, *settings.split(), *more])

    def peer(self, peer: str, parts: dict[str, Path]) -> Run:
        if peer != "llama.cpp":
            job = {
                "peer": peer,
                "folder": self.folder / "hf",
                "dtype": "float32" if peer == IN_F32 else self.machine.dtype,
                "threads": self.options.threads,
            }
            return measure([sys.executable, HERE / "peer_torch.py", json.dumps(job | {"parts": parts}, default=str)])
        lines = []
        for part, path in parts.items():
            rows = self.tokenized(part, path)
            lines += [
                f"{part} {len(rows)}",
                *(" ".join(map(str, [scored, len(tokens), *tokens])) for tokens, scored in rows),
            ]
        return measure(
            [self.options.work / "peer_llama", self.folder / "model.gguf", self.options.threads], "\n".join(lines)
        )

    def peers(self) -> list[str]:
        return [peer for peer in self.options.peers if peer != "llama.cpp" or (self.folder / "model.gguf").exists()]

    def check_losses(self, ours: Run, peer: str, theirs: Run) -> None:
        for part, figures in ours.printed["splits"].items():
            loss = theirs.printed[f"{part}_nats"] / figures["tokens"]
            # PyTorch's bf16 also rounds the logits, which moves GPT-2's loss by over 1%.
            is_rounded = self.machine.dtype == "bfloat16" and peer in ("transformers", "lm_eval")
            assert abs(loss / figures["loss"] - 1) < (5e-2 if is_rounded else 1e-3), (
                f"{peer} gives {loss}, and stepwatch {figures['loss']}"
            )

    def race(self, parts: dict[str, Path], alone: str | None) -> tuple[Run, Run, dict[str, Run]]:
        """stepwatch on all the parts and on one `alone`, and each peer on all; each program's best of the rounds."""
        peers = self.peers()
        runs: dict[str, list[Run]] = {name: [] for name in ["whole", "alone", *peers]}
        for _ in range(self.options.rounds):
            runs["whole"].append(ours := self.stepwatch(parts))
            for peer in peers:
                runs[peer].append(theirs := self.peer(peer, parts))
                self.check_losses(ours, peer, theirs)
            runs["alone"].append(self.stepwatch({alone: parts[alone]}) if alone else ours)
        best = {name: min(each, key=lambda run: run.seconds) for name, each in runs.items()}
        return best.pop("whole"), best.pop("alone"), best

    def row(
        self, what: str, ours: float, theirs: dict[str, float], least: float | None = None, unit: str = "s"
    ) -> None:
        digits = 1 if unit == "s" else 0
        cells = [
            f"{value:.{digits}f} {unit}" if value else "" for value in [ours, *map(theirs.get, self.options.peers)]
        ]
        rival = (
            min(theirs.values(), default=0)
            if unit == "s"
            else min(theirs.get(peer, 1e9) for peer in (IN_F32, "transformers"))
        )
        ratio, share = f"{rival / ours:.2f}×" if rival else "", f"{least / ours:.0%}" if least else ""
        print("|", " | ".join([self.name, what, *cells, ratio, share]), "|", flush=True)

    def apart(self, parts: dict[str, Path]) -> None:
        """Scoring and generation, each alone, from one run of each peer. It is the quickest way to both."""
        peers = {peer: self.peer(peer, parts) for peer in self.peers()}
        for part, what in [("val", f"scoring {self.options.sample_kib} KiB"), ("prompts", "generation alone")]:
            ours = self.stepwatch({part: parts[part]})
            for peer, theirs in peers.items():
                self.check_losses(ours, peer, theirs)
            seconds = {peer: run.printed[part] for peer, run in peers.items()}
            self.row(what, ours.seconds, seconds, self.least_seconds({part: parts[part]}))
        megabytes = {peer: run.peak_bytes / 1e6 for peer, run in peers.items()}
        self.row("peak memory", ours.peak_bytes / 1e6, megabytes, unit="MB")

    def run(self, text: str) -> None:
        work, size = self.options.work, self.options.sample_kib
        prompts = write_prompts(work / "prompts.txt", text)
        small, long = (write_texts(work / f"{kib}.jsonl", text, kib * KIB, 8 * KIB) for kib in (16, size))
        if "small" in self.options.rows:
            ours, alone, peers = self.race(parts := {"val": small, "prompts": prompts}, "prompts")
            self.row(
                "16 KiB and the prompts, start to exit",
                ours.seconds,
                {p: r.seconds for p, r in peers.items()},
                self.least_seconds(parts),
            )
            self.row(
                "generation alone",
                alone.seconds,
                {p: r.printed["prompts"] for p, r in peers.items()},
                self.least_seconds({"prompts": prompts}),
            )
            self.row("peak memory", ours.peak_bytes / 1e6, {p: r.peak_bytes / 1e6 for p, r in peers.items()}, unit="MB")
        if "default" in self.options.rows:
            train = write_texts(work / "train.jsonl", text[-size * KIB :], size * KIB // 4, 8 * KIB)
            ours, alone, peers = self.race(parts := {"val": long, "train": train, "prompts": prompts}, "val")
            what = f"{size} + {size // 4} KiB and the prompts, without imports"
            self.row(what, ours.seconds, {p: r.after_imports for p, r in peers.items()}, self.least_seconds(parts))
            self.row(
                f"scoring {size} KiB, long documents",
                alone.seconds,
                {p: r.printed["val"] for p, r in peers.items()},
                self.least_seconds({"val": long}),
            )
        if "short" in self.options.rows:
            ours, _, peers = self.race(parts := {"val": write_texts(work / "short.jsonl", text, size * KIB, 400)}, None)
            self.row(
                f"scoring {size} KiB, short documents",
                ours.seconds,
                {p: r.printed["val"] for p, r in peers.items()},
                self.least_seconds(parts),
            )
        if "apart" in self.options.rows:
            self.apart({"val": long, "prompts": prompts})
        if "streamed" in self.options.rows:
            whole, limited = (self.stepwatch({"val": long}, *limit) for limit in ([], ["--memory-limit", "2GiB"]))
            assert abs(whole.printed["splits"]["val"]["loss"] / limited.printed["splits"]["val"]["loss"] - 1) < 1e-6
            for what, run in [("held whole", whole), ("under 2 GiB, same loss", limited)]:
                self.row(
                    f"scoring {size} KiB {what}, peak {run.peak_bytes / 2**30:.2f} GiB",
                    run.seconds,
                    {},
                    self.least_seconds({"val": long}),
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a plain text file of at least 400 KB")
    parser.add_argument("--stepwatch", default="stepwatch")
    parser.add_argument(
        "--llama", type=Path, default=os.environ.get("CONDA_PREFIX"), help="where conda-forge's llama.cpp is"
    )
    parser.add_argument("--work", type=Path, default=Path("target/bench"))
    parser.add_argument(
        "--models", nargs="+", default=["gpt2", "llama-10m", "nanochat-d4", "qwen-0.5b"], help="see shapes.py"
    )
    parser.add_argument("--peers", nargs="*", default=[IN_F32, "transformers", "lm_eval", "llama.cpp"])
    parser.add_argument("--rows", nargs="+", default=["small", "default", "short"], help="also apart and streamed")
    parser.add_argument("--sample-kib", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--device", default="cpu", help="stepwatch's; the peers run on the CPU")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    if "llama.cpp" in options.peers:
        flags = f"-O3 -march=native -ffast-math -fopenmp -I{options.llama}/include -L{options.llama}/lib -Wl,-rpath,{options.llama}/lib -lllama"
        subprocess.run(["g++", HERE / "peer_llama.cpp", "-o", options.work / "peer_llama", *flags.split()], check=True)
    machine = Machine(options.threads)
    if machine.dtype == "float32" and {IN_F32, "transformers"} <= set(options.peers):
        options.peers.remove(IN_F32)
    print(
        f"{machine.name}: {machine.flops / 1e9:.0f} GFLOP/s, {machine.bandwidth / 1e9:.0f} GB/s; PyTorch in {machine.dtype}\n"
    )
    print("|", " | ".join(["model", "what", "stepwatch", *options.peers, "lead", "of the limit"]), "|")
    print("|---|---|" + "--:|" * (3 + len(options.peers)))
    for name in options.models:
        Bench(options, machine, name).run(options.text.read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
