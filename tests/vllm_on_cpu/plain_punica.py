from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


class Punica(PunicaWrapperCPU):
    """vLLM marks a token with no adapter by -1, which its torch code would take as the last adapter."""

    def add_shrink(self, y, x, *arguments, **options):
        super().add_shrink(y, x, *arguments, **options)
        for part in y:
            part[self.token_lora_indices[: len(part)] < 0] = 0
