"""A folder's full weights as a transformers model."""

from pathlib import Path
from typing import Any

from tf_train.checkpoints.mends import mend_transformers
from tf_train.checkpoints.misread import version_hint
from tf_train.checkpoints.tensor_names import is_tower
from tf_train.data.json_file import read_json
from tf_train.engines.compatibility import model_class
from tf_train.engines.quantization import check_quantization
from tf_train.errors import UserError


def load_model(folder: Path, dtype: str, gpus: int = 0, name: str | None = None, kind: Any = None) -> Any:
    mend_transformers()
    check_quantization(read_json(folder / "config.json"), name or str(folder), "transformers", gpus)
    model, loading = (kind or model_class(folder)).from_pretrained(
        folder,
        dtype=dtype,
        device_map={0: None, 1: "cuda"}.get(gpus, "balanced"),
        use_safetensors=True,
        trust_remote_code=False,
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    # transformers only warns, and leaves random numbers in their place.
    random = {*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}
    if missing := sorted(key for key in random if not is_tower(key)):
        raise UserError(
            f"{name or folder}: {len(missing)} of the model's tensors are missing or misshapen (first: {missing[0]})."
            + version_hint(folder)
        )
    return model.eval()
