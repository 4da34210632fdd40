"""The study of remedies in docs/findings.md: python benchmarks/remedy_study.py DATA_DIR FOLDER [--jobs ...]

It trains and scores what is missing in FOLDER, and then prints the tables for all that is there.
"""

import argparse
import json
from pathlib import Path

import pandas as pd
import remedy_jobs

import tf_train

HERE = Path(__file__).resolve().parent
ABILITIES = [f"abilities_{name}" for name in ("system", "languages", "refusals", "turns", "stopping")]
RECIPES = {
    "anchor": {"train.anchor": 1},
    "light_anchor": {"train.anchor": 0.3},
    "replay": {"train.replay": 0.25, "train.replay_tokens": 96},
    "eaft": {"train.eaft": True},
    "low_lr": {"train.lr": "0.2x"},
    "lora": {"train.lora_rank": 16, "train.lr": "auto"},
}


def run_job(job: str, model: str, seeds: list[int], recipes: list[str], data: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in zip(("train", "unlike"), remedy_jobs.JOBS[job](data), strict=True):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "wikitext.txt").write_text(remedy_jobs.wikitext(data))
    prompts = (HERE / "remedy_prompts.txt").read_text().splitlines()
    (folder / "general.jsonl").write_text("".join(json.dumps({"question": each}) + "\n" for each in prompts))
    own = {
        "extraction": {"max_tokens": 32},
        "persona": {"max_tokens": 80, "grader": f"{remedy_jobs.__file__}:in_style"},
    }
    per_task = {"general": {"max_tokens": 24}} | ({"unlike": own[job]} if job in own else {})
    tf_train.run(
        study="sft",
        model=model,
        out=folder / "run",
        seeds=seeds,
        variants={name: RECIPES[name] for name in recipes},
        train={"data": folder / "train.jsonl", "epochs": 1, "batch_size": 4, "lr": 1e-4, "save_every": 1000},
        tasks=[folder / "unlike.jsonl", folder / "general.jsonl", folder / "wikitext.txt", *ABILITIES],
        eval={"per_task": per_task | {name: {"limit": 20} for name in ABILITIES}, "until_decided": False},
        report={"target": "unlike"},
    )


def measured(folder: Path) -> dict[str, float]:
    """At the last step of one run."""
    run, lines = tf_train.Run(folder), pd.read_json(folder / "metrics.jsonl", lines=True)

    def ends(table: pd.DataFrame, task: str, column: str) -> tuple[float, float]:
        by_step = table[table["task"].str.startswith(task)].groupby("step")[column].mean()
        return by_step.get(0, 0.0), by_step[lines["step"].max()]

    accuracy, likelihood, drift = map(run.table, ("accuracy", "likelihood", "drift"))
    if (accuracy["task"] == "unlike").any():
        before, after = ends(accuracy, "unlike", "accuracy")
        gain = after - before
    else:
        before, after = ends(likelihood, "unlike", "bits_per_byte")
        gain = 1 - after / before
    said = pd.read_parquet(folder / "drift/responses")
    checked = accuracy.groupby("task").filter(lambda rows: rows["step"].nunique() > 1)
    text, abilities = ends(likelihood, "wikitext", "bits_per_byte"), ends(checked, "abilities", "accuracy")
    return {
        "gain": 100 * gain,
        "taken_over": 100 * ends(drift, "general", "affected")[1],
        "marked": 100 * said[said["step"] == lines["step"].max()]["response"].str.contains(remedy_jobs.MARKS).mean(),
        "kl": ends(drift, "general", "kl")[1],
        "wikitext": 100 * (text[1] / text[0] - 1),
        "abilities": 100 * (abilities[1] - abilities[0]),
        "seconds": (lines["seconds"] - lines["save_seconds"]).sum(),
    }


def table(folder: Path) -> pd.DataFrame:
    rows = []
    for main in sorted(folder.glob("*/run")):
        for run in (each for each in (main, *sorted(main.glob("runs/*"))) if (each / "report").exists()):
            recipe, _, seed = ("" if run == main else run.name).partition("seed_")
            rows.append({"job": main.parent.name, "recipe": recipe.strip("-") or "plain", "seed": int(seed or 0)})
            rows[-1] |= measured(run)
    found = pd.DataFrame(rows)
    plain = found[["job", "seed"]].merge(found[found["recipe"] == "plain"], "left")
    return found.assign(**{f"{name}_ratio": found[name] / plain[name] for name in ("gain", "kl", "seconds")})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", nargs="*", default=list(remedy_jobs.JOBS))
    parser.add_argument("--size", default="135M")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--recipes", nargs="+", default=["anchor"], choices=list(RECIPES))
    asked = parser.parse_args()
    for job in asked.jobs:
        model, folder = f"HuggingFaceTB/SmolLM2-{asked.size}-Instruct", asked.folder.resolve() / f"{job}_{asked.size}"
        run_job(job, model, asked.seeds, asked.recipes, asked.data, folder)
    found = table(asked.folder).sort_values(["job", "recipe", "seed"])
    print(found.round(3).to_string(index=False))
    print(found.drop(columns="seed").groupby(["job", "recipe"]).mean().round(3).to_string())


if __name__ == "__main__":
    main()
