"""Whether an engine has the library that a quantized model needs."""

import re
from collections.abc import Mapping
from typing import Any

from tf_train.errors import UserError, first_line


def check_quantization(config: Mapping[str, Any], name: str, engine: str, gpus: int) -> None:
    """`config` is the model's config.json."""
    if not (settings := config.get("quantization_config")):
        return
    from transformers.quantizers import AutoHfQuantizer
    from transformers.utils import is_bitsandbytes_available

    method = settings.get("quant_method", "bitsandbytes")  # the oldest configs name none
    quantized = f"{name} is quantized with {method}"
    if method == "bitsandbytes" and not is_bitsandbytes_available():
        raise UserError(f"{quantized}, which is not installed or is too old. Run `pip install -U bitsandbytes`.")
    if method == "bitsandbytes" or engine == "vllm":  # vLLM brings its own kernels for the other methods
        return
    try:
        # Where it does not know the method, from_pretrained would take the stored numbers for plain weights.
        quantizer = AutoHfQuantizer.from_config(dict(settings), pre_quantized=True)
        quantizer.validate_environment(device_map="cuda" if gpus else None, weights_only=True)
    except (ImportError, ValueError, RuntimeError, NotImplementedError) as error:
        if gpus and isinstance(error, RuntimeError):  # it wants a GPU, which may be on another node
            return
        cause = re.sub(r" - supported types.*|(?<=\w)>=[\d.]+(?=`)", "", first_line(error))  # a shell would redirect
        raise UserError(
            f"{quantized}, and transformers cannot load it here: {cause.rstrip('.')}. "
            "If vLLM serves it, eval.engine=vllm scores it too."
        ) from None
