"""vLLM's GPU wheel has no CPU kernels. With these few in plain torch, all the rest of it runs on a CPU."""

import torch


def slot_mapping(starts, positions, block_table, slots, block_size):
    count = int(starts[-1])
    requests = torch.repeat_interleave(torch.arange(len(starts) - 1), starts.diff())
    slots[:count] = block_table[requests, positions[:count] // block_size] * block_size + positions[:count] % block_size


def write_cache(key, value, key_cache, value_cache, slots, *_):
    size = key_cache.shape[2]
    key_cache[slots // size, :, slots % size] = key[: len(slots)]
    value_cache[slots // size, :, slots % size] = value[: len(slots)]


def attention(query, key_cache, value_cache, output, starts, lengths, scale, causal, alibi, window, table, cap, *_):
    assert causal and alibi is None and window == -1 and not cap
    for blocks, start, end, length in zip(table, starts.tolist(), starts[1:].tolist(), lengths.tolist(), strict=False):
        used = blocks[: -(-length // key_cache.shape[2])].long()
        key, value = (cache[used].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), key, value, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)
