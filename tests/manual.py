"""The manual's pages, and the code in them."""

import re
import shlex

from commands import CHECKOUT

PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
SMALL_TRAINING = ["train.steps=2", "train.save_every=1", "train.batch_size=2"]


def code_blocks(text, language):
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)


def commands_in(text):
    """The arguments of each tf-train command in the shell blocks."""
    lines = "".join(code_blocks(text, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line.partition(" > ")[0], comments=True)[1:] for line in lines if line.startswith("tf-train ")]
