"""vLLM's shortcuts in bfloat16, on weights with the outliers of real models."""

from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context

import pytest
from asking import ask, ask_all, at
from sixteen_bits import DECODING, PROMPTS, errors_over_plain, outlying, plain_log_probs
from tiny import make_adapter
from vllm_on_cpu.plain_plugin import computed_tokens

from tf_train.engines.interface import EngineJob, EngineSpec
from tf_train.prompting.requests import Continuation
from tf_train.runtime.environment import prepare_process

pytestmark = pytest.mark.vllm


def start(base, rank, device="cpu", shortcuts=True, **options):
    options |= {"gpu_memory_utilization": 0.3} if device == "cuda" else {}
    return EngineSpec("vllm", base, "bfloat16", int(device == "cuda"), 128, rank, options, shortcuts=shortcuts).start()


def assert_as_exact_as_plain(engine, base, folder, responses, device="cpu"):
    errors = errors_over_plain(engine, base, folder, responses, "bfloat16", device)
    # Several tokens at once take the other path, through the prompt's log-probabilities.
    exact, plain = (plain_log_probs(base, folder, responses, dtype, device) for dtype in ("float32", "bfloat16"))
    rows = [prompt.tokens + response.tokens for prompt, response in zip(PROMPTS, responses, strict=True)]
    pairs = [
        (row[:end], row[end : end + 2]) for row in rows for end in range(len(row) - DECODING.max_tokens, len(row), 2)
    ]
    ours = ask(engine, folder, [Continuation(*each) for each in pairs])
    exact, plain = (each.reshape(-1, 2).sum(1) for each in (exact, plain))
    errors["branches"] = abs(ours - exact).mean() / abs(plain - exact).mean()
    assert max(errors.values()) < 2, errors


def adapters_in_one_batch(engine, base, folder, device="cpu"):
    folders = [base, *(make_adapter(folder / str(n), base, n, target_modules=["v_proj", "up_proj"]) for n in (1, 2))]
    for each, responses in zip(folders, ask_all(engine, *((each, PROMPTS, DECODING) for each in folders)), strict=True):
        assert_as_exact_as_plain(engine, base, each, responses, device)


def check_adapters(kind, folder, device):
    base = outlying(folder / "base", kind)
    adapters_in_one_batch(start(base, 8, device), base, folder, device)


def check_a_reload(kind, folder, device):
    base, other = (outlying(folder / str(seed), kind, seed) for seed in range(2))
    engine = start(base, 0, device)
    for each in (base, other):
        assert_as_exact_as_plain(engine, base, each, ask(engine, each, PROMPTS, DECODING), device)


@pytest.mark.parametrize("check", [check_adapters, check_a_reload])
@pytest.mark.parametrize("kind", ["qwen2", "llama"])
def test_on_a_cpu(vllm_on_cpu, tmp_path, kind, check):
    check(kind, tmp_path, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("check", [check_adapters, check_a_reload])
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_on_a_gpu(device, tmp_path, monkeypatch, check):
    """In a new process, since vLLM picks its platform once and never frees the GPU."""
    if not find_spec("vllm"):
        pytest.skip("needs vLLM")
    monkeypatch.setenv("VLLM_PLUGINS", "")
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    with ProcessPoolExecutor(1, get_context("spawn"), prepare_process) as process:
        process.submit(check, "qwen2", tmp_path, device).result()


def test_without_shortcuts_nothing_is_shared_whatever_the_options_say(vllm_on_cpu, tmp_path):
    base = outlying(tmp_path / "base")
    engine = start(base, 8, shortcuts=False, enable_prefix_caching=True, max_loras=4, enforce_eager=False)
    adapters_in_one_batch(engine, base, tmp_path)
    config = engine._llm.llm_engine.vllm_config
    assert (config.model_config.enforce_eager, config.lora_config.max_loras) == (True, 1)
    question = [Continuation(list(range(10, 60)), [7])]
    with computed_tokens(engine) as counts:
        ask_all(engine, (base, question), (base, question))
    assert sum(counts) == 2 * 50
    engine.submit(EngineJob(-1, at(tmp_path / "1"), PROMPTS, DECODING))
    engine.step()
    assert not engine.has_room
