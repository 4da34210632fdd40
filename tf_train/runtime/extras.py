"""Training is an extra, because VERL holds transformers and torch at older versions."""

from importlib.util import find_spec

from tf_train.errors import UserError

INSTALL_TRAINING = (
    "In a clone of tf-train, run `pip install '.[train]'`, "
    "or on a GPU node `pip install -c constraints/gpu.txt '.[train,vllm]'`."
)


def can_train() -> bool:
    return find_spec("verl") is not None


def require_training() -> None:
    if not can_train():
        raise UserError(f"training needs VERL, which is not installed. {INSTALL_TRAINING}")
