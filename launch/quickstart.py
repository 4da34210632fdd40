"""Run tf-train from a checkout with nothing but Python: the first call installs all it needs into .venv.

python3 launch/quickstart.py COMMAND key=value ...   any tf-train command
python3 launch/quickstart.py test [pytest options]   the tests
python3 launch/quickstart.py setup                   only install
"""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
ENVIRONMENT = CHECKOUT / ".venv"
PYTHON = ENVIRONMENT / "bin" / "python"


def has_gpu() -> bool:
    return (
        bool(shutil.which("nvidia-smi")) and subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0
    )


def install() -> None:
    extras, constraints = ("vllm,test", "gpu.txt") if has_gpu() else ("test", "cpu.txt")
    inputs = [CHECKOUT / "pyproject.toml", CHECKOUT / "constraints" / constraints]
    wanted = hashlib.sha256(bytes(CHECKOUT) + b"".join(path.read_bytes() for path in inputs)).hexdigest()
    installed = ENVIRONMENT / "installed"
    if installed.exists() and installed.read_text() == wanted:
        return
    print(f"Installing tf-train into {ENVIRONMENT}. This takes a few minutes, once.", file=sys.stderr)
    venv.create(ENVIRONMENT, with_pip=True, symlinks=True)
    pip = [str(PYTHON), "-m", "pip", "install", "--quiet", "--constraint", str(inputs[1])]
    if subprocess.run([*pip, "--editable", f"{CHECKOUT}[{extras}]"]).returncode:
        sys.exit("error: pip could not install tf-train. Its reason is above.")
    installed.write_text(wanted)


def main(arguments: list[str]) -> None:
    if sys.version_info[:2] not in [(3, 11), (3, 12)]:
        sys.exit(f"error: tf-train needs Python 3.11 or 3.12, and this is {sys.version.split()[0]}.")
    install()
    if arguments[:1] == ["test"]:
        os.chdir(CHECKOUT)
        os.execv(PYTHON, [str(PYTHON), "-m", "pytest", *arguments[1:]])
    elif arguments != ["setup"]:
        os.execv(PYTHON, [str(PYTHON), "-P", "-m", "tf_train", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
