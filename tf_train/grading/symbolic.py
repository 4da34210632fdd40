"""The process that runs math-verify: one JSON question in, one JSON answer out, a line each.

SymPy can work for ever on a short formula, and math-verify's own time limit needs the main thread. So it
runs here, and the kernel ends this process when an answer has used up its CPU time.
"""

import json
import logging
import resource
import signal
import sys

import sympy
from math_verify import parse, verify

_CPU_SECONDS = 5
_MEMORY_BYTES = 4 << 30
_SMALL = 1e-3


def compare(text: str, is_formula: bool, reference: str) -> tuple[str | None, bool]:
    """The answer in `text`, and whether it equals the reference."""
    found = _parse_formula(text) if is_formula else parse(text, parsing_timeout=None)
    if not found:
        return None, False
    expected = _parse_formula(reference)
    equal = verify(expected, found, timeout_seconds=None) and not _small_and_different(expected[0], found[0])
    return str(found[-1]), bool(equal)


def _parse_formula(formula: str) -> list:
    return parse(f"\\boxed{{{formula.strip('$')}}}", parsing_timeout=None)


def _small_and_different(one: object, other: object) -> bool:
    """math-verify's tolerance is absolute, which makes all tiny numbers equal."""
    if not all(isinstance(each, sympy.Expr) and each.is_number for each in (one, other)):
        return False
    try:
        a, b = complex(sympy.N(one)), complex(sympy.N(other))
    except (TypeError, OverflowError):
        return False
    size = max(abs(a), abs(b))
    # An expression that is exactly 0 evaluates to rounding noise far below any real answer.
    return 1e-100 < size < _SMALL and abs(a - b) > size * _SMALL


def serve() -> None:
    logging.disable()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    if resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    replies, sys.stdout = sys.stdout, sys.stderr
    # math-verify hides its errors, so a broken LaTeX parser would grade everything as wrong.
    if not compare("\\frac{2}{4}", True, "0.5")[1]:
        sys.exit("math-verify cannot parse LaTeX. Install math-verify[antlr4_9_3].")
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        reply = compare(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve()
