"""Real models, adapters and data files, small enough to make on the spot."""

import json
import string
from dataclasses import asdict
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tf_train.checkpoints.base_model import resolve_base
from tf_train.checkpoints.checkpoint import step_folder, write_manifest
from tf_train.run_folder.folder import RunFolder

# As in Llama 3: the template writes the BOS that the tokenizer also adds, and a turn does not end with EOS.
TEMPLATE = (
    "<s>{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SPECIAL = ["<unk>", "<s>", "</s>", "<end>", "<system>", "<user>", "<assistant>"]


def make_model(folder, alphabet=string.printable, template=TEMPLATE, seed=0, kind="llama", **config):
    """A random two-layer model with a token for each character."""
    vocabulary = {token: n for n, token in enumerate([*SPECIAL, *alphabet])}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>", pad_token="<unk>"
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    settings = {
        "vocab_size": len(vocabulary),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": True,
        "initializer_range": 0.2,
    }
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings | config)).save_pretrained(folder)
    return folder


def make_adapter(folder, base, seed, size=0.1, **options):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options)
    model = get_peft_model(load_as_saved(base), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=size)
    model.save_pretrained(folder)
    return folder


def change_tensors(folder, change):
    (path,) = folder.glob("*.safetensors")
    save_file(change({key: tensor.clone() for key, tensor in load_file(path).items()}), path, {"format": "pt"})
    return folder


def add_outliers(folder):
    """As in real models, and exact in bfloat16: key biases of 170, as in Qwen 2.5, and a few massive activations.

    Every key has the same bias, and RoPE hardly turns the dimensions that hold it. So it adds about the same large
    number to all of a query's scores, which cancels in the softmax unless the scores are rounded first.
    """
    config = AutoConfig.from_pretrained(folder)
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    def change(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("k_proj.bias", "q_proj.bias")):
                tensor[size - 1 :: size] = 170 if "k_proj" in name else 12
            elif name.endswith(("k_proj.weight", "q_proj.weight")) and name.replace("weight", "bias") in tensors:
                tensor[size - 1 :: size] = tensor[size // 2 - 1 :: size] = 0
            elif name.endswith("layers.0.mlp.down_proj.weight"):
                tensor[3] *= 20
        return {name: tensor.bfloat16().to(tensor.dtype) for name, tensor in tensors.items()}

    return change_tensors(folder, change)


def make_run(out, base, steps=(2, 4)):
    """A run folder with a random adapter at each step, as if it had been trained."""
    run = RunFolder(out)
    record = asdict(resolve_base(str(base), run).record())
    run.save_settings({"model": str(base), "data_dir": None, "tasks": [], "seed": 0, "eval": {}, "base": record})
    for step in steps:
        make_adapter(step_folder(run, step), base, seed=step)
        write_manifest(step_folder(run, step), {"step": step, "phase": "sft", "kind": "trained", "base": record})
    return run


def load_as_saved(folder, **options):
    """With its vision wrapper, if it has one."""
    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, **options)


def load_plainly(base, folder):
    """As a user would, with nothing of ours."""
    from peft import PeftModel

    if (folder / "adapter_config.json").exists():
        return PeftModel.from_pretrained(load_as_saved(base), folder).eval()
    return load_as_saved(folder, dtype=torch.float32).eval()


@torch.no_grad()
def log_likelihood(model, context, tokens):
    log_probs = model(torch.tensor([context + tokens])).logits[0].double().log_softmax(-1)
    return sum(log_probs[len(context) + n - 1, token].item() for n, token in enumerate(tokens))


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sums(pairs):
    return [{"problem": f"{a}+{b}=", "answer": str(a + b)} for a, b in pairs]
