"""The rules beside plain math-verify, on responses with known labels. `--list` prints each row that we get wrong.

python benchmarks/grading_accuracy.py DATA
"""

import json
import logging
import sys
from pathlib import Path

from math_verify import parse, verify

from tf_train import is_correct


def plain_math_verify(response: str, reference: str) -> bool:
    return verify(parse(reference if "$" in reference else f"${reference}$"), parse(response))


def accepted(rows: list[dict], verdicts: list[bool]) -> str:
    counts = ([v for row, v in zip(rows, verdicts, strict=True) if row["correct"] == label] for label in (True, False))
    return ", ".join(f"{sum(each)}/{len(each)}" for each in counts)


if __name__ == "__main__":
    logging.disable()
    print("Right answers accepted, wrong answers accepted")
    for name in ("hardverify_math", "math_qwen", "gsm8k_gpt3"):
        lines = Path(sys.argv[1], "graded_responses", f"{name}.jsonl").read_text().splitlines()
        rows = [json.loads(line) for line in lines]
        bare = name == "hardverify_math"  # final answers alone, which math-verify finds only in a box
        responses = [f"\\boxed{{{row['response']}}}" if bare else row["response"] for row in rows]
        theirs = [plain_math_verify(each, row["answer"]) for each, row in zip(responses, rows, strict=True)]
        ours = [is_correct(each, row["answer"]) for each, row in zip(responses, rows, strict=True)]
        print(f"{name}: math-verify {accepted(rows, theirs)}; rules {accepted(rows, ours)}")
        if bare:
            print(f"  with no box: rules {accepted(rows, [is_correct(r['response'], r['answer']) for r in rows])}")
        for row, peer, own in zip(rows, theirs, ours, strict=True):
            if "--list" in sys.argv and (own != row["correct"] or (own != peer and not bare)):
                answer = row.get("extracted") or row["response"][-100:]
                print(f"  label {row['correct']}, math-verify {peer}, rules {own}: {answer!r} for {row['answer']!r}")
