"""Models as other versions of transformers save them."""

import json
import zlib

import numpy as np
import torch
from tiny import change_tensors, make_model

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
THETA = {"rope_theta": 500_000.0}
OLMO3_ROPE = {
    "4.57.6": THETA | {"rope_scaling": YARN},
    "5.10.4": {"rope_parameters": YARN | THETA},
    "5.27.1": {
        "rope_parameters": {"full_attention": YARN | THETA, "sliding_attention": {"rope_type": "default"} | THETA}
    },
}
# Of `trainers.write_task` under `make_olmo3`, by plain transformers 4.57.6 and 5.27.1, each on its own config.
OLMO3_SCORES = [-24.851, -25.57817]


def as_saved_by(folder, version, without=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept | changes | {"transformers_version": version}))
    return folder


def make_olmo3(folder, version):
    """With the same weights under every version of torch and transformers."""

    def drawn(name, tensor):
        values = np.random.RandomState(zlib.crc32(name.encode())).normal(tensor.ndim == 1, 0.2, tensor.shape)
        return torch.tensor(values, dtype=torch.float32)

    shape = {"hidden_size": 64, "num_attention_heads": 2, "layer_types": ["sliding_attention", "full_attention"]}
    make_model(folder, kind="olmo3", sliding_window=24, pad_token_id=0, eos_token_id=2, **shape)
    change_tensors(folder, lambda tensors: {name: drawn(name, tensor) for name, tensor in tensors.items()})
    return as_saved_by(folder, version, ("rope_parameters", "rope_scaling", "rope_theta"), **OLMO3_ROPE[version])
