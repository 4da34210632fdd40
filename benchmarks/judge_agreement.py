"""How often a judge agrees with the labels, on the answers of HardVerify-Math that the rules reject.

python benchmarks/judge_agreement.py DATA judge.model=HuggingFaceTB/SmolLM2-360M-Instruct
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import tf_train

if __name__ == "__main__":
    lines = Path(sys.argv[1], "graded_responses/hardverify_math.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    with tempfile.TemporaryDirectory() as scratch:
        table = [
            {"step": 1, "problem_id": n, "correct": row["correct"], "reference": row["answer"]}
            | {"response": f"\\boxed{{{row['response']}}}"}
            for n, row in enumerate(rows)
        ]
        Path(scratch, "hard.jsonl").write_text("\n".join(map(json.dumps, table)))
        for command in (["import", f"source={scratch}/hard.jsonl"], ["grade", *sys.argv[2:]]):
            subprocess.run([sys.executable, "-m", "tf_train", *command, f"out={scratch}/run"], check=True)
        outcomes = tf_train.load_outcomes(f"{scratch}/run").assign(label=[row["correct"] for row in rows])
    judged = outcomes.dropna(subset="judge_correct")
    print(f"Agreement on {len(judged)} answers: {(judged.judge_correct == judged.label).mean():.1%}")
    for label, each in judged.groupby("label"):
        print(f"  {'right' if label else 'wrong'} answers accepted: {each.judge_correct.sum()}/{len(each)}")
