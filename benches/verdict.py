"""Measures `stepwatch verdict` beside the classical stopping rules, on labelled curves and on simulated healthy runs.

The folder has one JSON file a run: `label` (healthy, overfit or diverged), `onset` (the best or the first bad step),
and the lists `steps`, `train` and `val`, with null for a loss that is not finite.
"""

import argparse
import itertools
import json
import math
import random
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

Curve = dict[str, Any]
Rule = Callable[[Curve], list[str]]
ALERTS = ("overfitting", "val_rising", "diverged")


def ours(binary: str) -> Rule:
    def states(curve: Curve) -> list[str]:
        rows = zip(curve["steps"], curve["train"], curve["val"], strict=True)
        with tempfile.NamedTemporaryFile("w", suffix=".csv") as log:
            log.write(
                "step,train_loss,val_loss\n"
                + "".join(",".join(map(str, row)) + "\n" for row in rows).replace("None", "nan")
            )
            log.flush()
            judged = json.loads(subprocess.check_output([binary, "verdict", log.name, "--json"]))
        return [point["verdict"] for point in judged["checkpoints"]]

    return states


def classical(stops: Callable[[list[float], int], bool]) -> Rule:
    """`stops` sees the validation losses so far and the index of their lowest. Its alarm stays on until a new lowest."""

    def states(curve: Curve) -> list[str]:
        losses, found = [math.inf if loss is None else loss for loss in curve["val"]], [""]
        for count in range(1, len(losses) + 1):
            lowest = losses.index(min(losses[:count]))
            found.append("overfitting" if lowest < count - 1 and (found[-1] or stops(losses[:count], lowest)) else "")
        return found[1:]

    return states


def simulated(seed: int) -> Curve:
    """500 checkpoints with 0.1 to 0.5% of noise, which in a third of the runs carries over from one to the next."""
    draw = random.Random(seed)
    noise, memory, pace = draw.uniform(0.001, 0.005), draw.choice([0, 0, 0.5]), draw.choice([10, 30, 100, 300])
    base = [2.5 + 2 * (math.exp(-at / pace) if seed % 2 else (at + 1) ** -0.5) for at in range(500)]
    errors = itertools.accumulate(
        (draw.gauss(0, noise) for _ in base), lambda old, new: memory * old + math.sqrt(1 - memory**2) * new
    )
    train = [loss * (1 - 0.15 * at / 500) * (1 + draw.gauss(0, noise)) for at, loss in enumerate(base)]
    return {
        "steps": range(1, 501),
        "train": train,
        "val": [loss * (1 + error) for loss, error in zip(base, errors, strict=True)],
    }


def delay(curve: Curve, states: list[str], wanted: str) -> int | None:
    later = states[curve["steps"].index(curve["onset"]) :]
    return later.index(wanted) if wanted in later else None


def changes(runs: list[list[Any]]) -> str:
    return f"{statistics.mean(sum(a != b for a, b in itertools.pairwise(states)) for states in runs):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves", type=Path)
    parser.add_argument("--stepwatch", default="stepwatch")
    options = parser.parse_args()
    curves = [json.loads(path.read_text()) for path in sorted(options.curves.glob("*.json"))]
    healthy, overfit, diverged = (
        [curve for curve in curves if curve["label"] == label] for label in ("healthy", "overfit", "diverged")
    )
    long = [simulated(seed) for seed in range(1000, 1200)]
    rules = {
        "stepwatch": ours(options.stepwatch),
        "patience 1": classical(lambda losses, lowest: len(losses) - lowest > 1),
        "patience 3": classical(lambda losses, lowest: len(losses) - lowest > 3),
        "three rises in a row (UP3)": classical(
            lambda losses, _: len(losses) > 3 and all(a < b for a, b in itertools.pairwise(losses[-4:]))
        ),
        "2% over the best (GL2)": classical(lambda losses, lowest: losses[-1] > 1.02 * losses[lowest]),
    }
    print(
        "| rule | healthy runs alerted | overfitting caught | median delay | alert changes a run | simulated runs alerted |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for name, rule in rules.items():
        alerts, simulated_alerts = (
            [[state in ALERTS for state in rule(curve)] for curve in group] for group in (healthy + overfit, long)
        )
        delays = [found for curve in overfit if (found := delay(curve, rule(curve), "overfitting")) is not None]
        false, caught = f"{sum(map(any, alerts[: len(healthy)]))} of {len(healthy)}", f"{len(delays)} of {len(overfit)}"
        print(
            f"| {name} | {false} | {caught} | {statistics.median(delays):g} | {changes(alerts)} | {sum(map(any, simulated_alerts))} of {len(long)} |"
        )
    rule = rules["stepwatch"]
    print("\nDelays on the diverged runs:", [delay(curve, rule(curve), "diverged") for curve in diverged])
    print(
        "Changes among all states, a run:",
        *(changes([rule(curve) for curve in group]) for group in (healthy + overfit, long)),
    )


if __name__ == "__main__":
    main()
