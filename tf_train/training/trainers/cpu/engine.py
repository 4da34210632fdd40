"""The training engine, registered for the CPU."""

from typing import Any

from verl.workers.engine import EngineRegistry

from tf_train.engines.hf import onednn
from tf_train.training.trainers.engine import PackingEngine


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device="cpu")
class CpuEngine(PackingEngine):
    def _build_fsdp_module(self, module: Any) -> Any:
        """VERL offloads a forward-only model to pinned memory, which needs a GPU. It is on the CPU already."""
        onednn.adopt_for_training(module)
        forward_only = self.engine_config.forward_only
        object.__setattr__(self.engine_config, "forward_only", False)
        try:
            return super()._build_fsdp_module(module)
        finally:
            object.__setattr__(self.engine_config, "forward_only", forward_only)
