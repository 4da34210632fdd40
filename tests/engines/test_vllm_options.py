import pytest

from tf_train.engines.vllm_options import with_room_to_score

GEMMA, QWEN, LLAMA_2 = 262_144, 152_064, 32_000


@pytest.mark.parametrize(
    ("vocabulary", "gibibytes", "tokens"),
    [(GEMMA, 24, 256), (QWEN, 24, 512), (LLAMA_2, 24, 2048), (GEMMA, 80, 1024), (QWEN, 80, 2048), (GEMMA, 0, 256)],
)
def test_a_long_texts_logits_fit_beside_what_vllm_reserves(vocabulary, gibibytes, tokens):
    assert with_room_to_score({}, 8192, vocabulary, gibibytes << 30 or None) == {"max_num_batched_tokens": tokens}
    assert with_room_to_score({}, tokens, vocabulary, gibibytes << 30 or None) == {}


@pytest.mark.parametrize(
    ("options", "tokens"),
    [({"gpu_memory_utilization": 0.7}, 1024), ({"max_num_seqs": 300}, 300), ({"max_num_batched_tokens": 4096}, 4096)],
)
def test_the_users_options_count(options, tokens):
    assert with_room_to_score(options, 8192, GEMMA, 24 << 30) == options | {"max_num_batched_tokens": tokens}
