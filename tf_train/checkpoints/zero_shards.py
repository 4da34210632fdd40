"""DeepSpeed ZeRO's partitions. Its converter runs whatever their pickles say, so that is left to the user."""

from collections.abc import Sequence
from pathlib import Path

from tf_train.checkpoints.weights import is_adapter, tensor_shapes, weight_files
from tf_train.config.arguments import shell_word

_STATES = "*model_states.pt"


def is_tag_folder(folder: Path) -> bool:
    """One save's partitions. Trainer and Accelerate put it inside a checkpoint."""
    return any(folder.glob(_STATES)) or any(folder.glob("*optim_states.pt"))


def zero_tag(folder: Path) -> str | None:
    """Where a checkpoint's partitions lie within it, if it has any."""
    tags = [str(path.relative_to(folder)) for path in (folder, *sorted(folder.glob("*/"))) if any(path.glob(_STATES))]
    if len(tags) > 1 and (folder / "latest").is_file():
        return next((tag for tag in tags if tag == (folder / "latest").read_text("utf-8", "replace").strip()), None)
    return next(iter(tags), None)


def converted_files(folder: Path) -> list[Path]:
    """What the converter wrote beside weights that it did not replace."""
    return sorted(folder.glob("model*.safetensors" if is_adapter(folder) else "model-*.safetensors"))


def lacks_own_weights(folder: Path) -> bool:
    """Under ZeRO-3, save_pretrained writes no tensors, or empty ones, unless they were gathered first."""
    if not weight_files(folder)[0].exists():
        return not weight_files(folder, pickled=True)[0].exists()
    shapes = tensor_shapes(folder, may_be_empty=True)
    return not shapes or [0] in shapes.values()


def way_to_convert(folders: Sequence[Path]) -> str:
    commands = (
        f"python -m deepspeed.utils.zero_to_fp32 {shell_word(each)} {shell_word(each)} "
        f"--tag {shell_word(zero_tag(each))} --safe_serialization"
        for each in folders
    )
    return (
        "DeepSpeed's converter runs the code in a checkpoint's pickles. If you trust them, run this where deepspeed is "
        f"installed: `{' && '.join(commands)}`"
    )
