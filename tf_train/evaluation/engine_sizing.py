"""The engine that a sweep's workers start, with room for its longest request."""

from collections.abc import Collection
from dataclasses import replace

from tf_train.checkpoints.base_model import size_without_download
from tf_train.checkpoints.tokenizer_files import adds_tokens
from tf_train.config.schema import Eval
from tf_train.engines.interface import EngineSpec
from tf_train.engines.registry import engine_kind
from tf_train.engines.resources import WorkerResources
from tf_train.engines.vllm_options import with_room_to_score
from tf_train.prompting.renderer import Renderer
from tf_train.runtime.preflight import gpu_memory
from tf_train.tasks.measurements import PreparedTask
from tf_train.terminal import warn

_ROOM_FOR_SPELLING = 256


class EngineSizing:
    def __init__(self, resources: WorkerResources, settings: Eval, renderer: Renderer) -> None:
        self._resources, self._options, self._renderer = resources, settings.vllm, renderer
        self.longest = 0  # request so far. It never shrinks, since vLLM restarts when it changes

    def with_room_for(self, spec: EngineSpec, asked: Collection[PreparedTask]) -> EngineSpec:
        resources, reserves_memory = self._resources, engine_kind(spec.name).reserves_memory
        if not reserves_memory and not resources.gpus:
            return spec
        longest = self.longest = max(self.longest, *(prepared.longest() for prepared in asked))
        size = size_without_download(str(spec.base)) if resources.gpus else None
        if (estimate := resources.estimate(size, longest, "eval.gpus_per_worker")) and not estimate.fits:
            warn(estimate.warning())
        if not reserves_memory:
            return spec
        if spec.tokenizer and adds_tokens(spec.tokenizer, spec.base):  # spelled out for the base, prompts are longer
            longest = min(_ROOM_FOR_SPELLING + 2 * longest, self._renderer.context_length + 1)
        options = self._options
        if resources.gpus and (scored := [task.longest() for task in asked if not task.decoding]):
            vocabulary = (size and size.vocabulary) or len(self._renderer.tokenizer)
            options = with_room_to_score(options, max(scored), vocabulary, gpu_memory(resources.machine))
        return replace(spec, longest=longest, options=options)
