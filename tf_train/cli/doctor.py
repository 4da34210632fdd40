"""Say whether this machine or cluster can train and sweep, and how to mend what cannot."""

import tempfile
from pathlib import Path

from tf_train import atomic
from tf_train.config.compose import Request
from tf_train.doctor.bug_report import bug_report
from tf_train.doctor.checkup import Checkup
from tf_train.errors import RunError, UserError
from tf_train.runtime.diagnosis import Diagnosis, Severity
from tf_train.terminal import printable, say

REPORT_NAME = "tf-train-doctor.txt"


def main(request: Request) -> None:
    config, given = request.config, request.given
    out = Path(config.out or ".").expanduser().resolve()
    if out.is_file():
        raise UserError(f"out={out} is a file. Name a folder.")
    checkup, lines, failed = Checkup(config, given, out), [], []
    for diagnosis in checkup.run():
        lines.append(_format(diagnosis))
        print(lines[-1], flush=True)
        if diagnosis.failed:
            failed.append(diagnosis.check)
    if not config.dry_run:
        path = _write(bug_report(lines, checkup.keys, checkup.nodes, checkup.logs), out)
        say(f"For a bug report, attach {path}")
    if failed:
        raise RunError(f"these checks failed: {', '.join(dict.fromkeys(failed))}.")
    print("The quick checks passed. Leave out dry_run=true for the trial." if config.dry_run else "All checks passed.")


def _format(diagnosis: Diagnosis) -> str:
    label = {Severity.OK: "ok", Severity.WARNING: "warning"}.get(diagnosis.severity, "FAILED")
    line = f"{label:<8}{diagnosis.check:<15}{printable(diagnosis.cause)}"
    return f"{line}\n{'':<23}{diagnosis.cure}" if diagnosis.cure else line


def _write(report: str, out: Path) -> Path:
    try:
        atomic.write_text(path := out / REPORT_NAME, report)
    except OSError:  # which may be just what it reports
        atomic.write_text(path := Path(tempfile.mkdtemp(prefix="tf-train-"), REPORT_NAME), report)
    return path
