"""The process that runs math-verify: one JSON question in, one JSON answer out, a line each.

SymPy can work for ever on a short formula, and math-verify's own time limit needs the main thread. So it
runs here, and the kernel ends this process when an answer has used up its CPU time.
"""

import json
import logging
import resource
import signal
import sys

from math_verify import parse
from math_verify.grader import get_pct_val

from tf_train.grading.rules.equivalence import equivalent
from tf_train.grading.rules.values import canonical_form

_MEMORY_BYTES = 4 << 30
_CPU_SECONDS = {"answer_in": 5, "canonical_form": 2, "equivalent": 5}


def answer_in(prose: str) -> str | None:
    found = parse(prose, parsing_timeout=None)
    if not found:
        return None
    text = str(found[-1]).strip()
    return f"{text}\\%" if get_pct_val(found[0]) is not None and "%" not in text else text


def serve() -> None:
    logging.disable()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    if resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    replies, sys.stdout = sys.stdout, sys.stderr
    # math-verify hides its errors, so a broken LaTeX parser would grade everything as wrong.
    if not equivalent("\\frac{2}{4}", "0.5"):
        sys.exit("math-verify cannot parse LaTeX. Install math-verify[antlr4_9_3].")
    functions = {"answer_in": answer_in, "canonical_form": canonical_form, "equivalent": equivalent}
    for line in sys.stdin:
        function, arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS[function])
        try:
            reply = functions[function](*arguments)  # type: ignore[operator]
        except (MemoryError, RecursionError):
            signal.raise_signal(signal.SIGPROF)
        except Exception:  # SymPy has no one error for a formula that means nothing
            reply = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), file=replies, flush=True)
