"""What the fork server of `workers.py` imports once for all its children."""

import gc
import os

import peft  # noqa: F401
import torch
from transformers import AutoTokenizer, LlamaForCausalLM  # noqa: F401

import tf_train.engines.hf.engine
import tf_train.engines.hf.reward
import tf_train.engines.proven_engine  # noqa: F401
from tf_train.checkpoints.transformers_faults import mend_transformers
from tf_train.evaluation.workers import child_worker

mend_transformers()
gc.freeze()


def serve(connection, environment, umask, prepare):
    os.setsid()
    os.umask(umask)
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    if prepare:
        prepare()
    child_worker.serve(connection)
