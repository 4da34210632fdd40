"""What earlier releases wrote, in the present format. It is applied in memory, as each file is read."""

from typing import Any


def migrated_state(document: dict[str, Any]) -> dict[str, Any]:
    """The content of config.yaml."""
    for phase in (*(document.get("trained") or ()), *((document.get("origin") or {}).get("phases") or ())):
        if phase.get("holdout"):
            phase.setdefault("holdout_by", "prompt")
    return document
