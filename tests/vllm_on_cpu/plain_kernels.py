"""vLLM's GPU wheel has no CPU kernels. With these few in plain torch, all the rest of it runs on a CPU.

Each has the name and arguments of vLLM's own. `rows` are the places of a batch's requests in the runner's tables, and
`starts` those of their tokens in the batch.
"""

import numpy as np
import torch


def init_cpu_memory_env(*_):
    pass


def get_scheduler_metadata(*_):
    pass


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_):
    size = key_cache.shape[2]
    key_cache[slots // size, :, slots % size] = key[: len(slots)]
    value_cache[slots // size, :, slots % size] = value[: len(slots)]


def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, starts, lengths, scale, causal, alibi, window, table, cap, *_
):
    assert causal and alibi is None and not cap
    for blocks, start, end, length in zip(table, starts.tolist(), starts[1:].tolist(), lengths.tolist(), strict=False):
        used, known = blocks[: -(-length // key_cache.shape[2])].long(), length - (end - start)
        first = 0 if window == -1 else max(0, known - window + 1)  # vLLM has freed the blocks before it
        key, value = (cache[used].transpose(0, 1).flatten(1, 2)[:, first:length] for cache in (key_cache, value_cache))
        behind = torch.arange(known, length)[:, None] - torch.arange(first, length)
        mask = (behind >= 0) & (behind < (length if window == -1 else window))
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), key, value, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def gelu_tanh_and_mul(output, both):
    gate, up = both.chunk(2, -1)
    output.copy_(torch.nn.functional.gelu(gate, approximate="tanh") * up)


def prepack_moe_weight(weight, output, _):
    output.copy_(weight)


def cpu_fused_moe(output, inputs, gate_up, down, gate_up_bias, down_bias, shares, experts, is_weighted, activation, _):
    assert gate_up_bias is None and down_bias is None and not is_weighted and activation == "gelu_tanh"
    both = torch.einsum("th,tkih->tki", inputs, gate_up[experts])
    gelu_tanh_and_mul(hidden := both[..., : down.shape[-1]], both)
    output.copy_(torch.einsum("tki,tkhi,tk->th", hidden, down[experts], shares.to(hidden.dtype)))


def _owners(starts, count):
    """For each token, the place of its request in the batch."""
    return torch.repeat_interleave(torch.arange(count), starts[: count + 1].diff())


def _positions(rows, starts, computed):
    """Each token's row, and its position in its sequence."""
    owners = _owners(starts, len(rows))
    return rows[owners], computed[rows[owners]] + torch.arange(len(owners)) - starts[owners]


def compute_slot_mapping_kernel_impl(starts, positions, table, slots, size):
    compute_slot_mapping_cpu(table, slots, torch.arange(len(starts) - 1), starts, positions, size)


# vLLM 0.24 does the rest in torch itself.


def compute_slot_mapping_cpu(table, slots, rows, starts, positions, size, *_):
    owners = rows[_owners(starts, len(rows))]
    positions = positions[: len(owners)]
    slots[: len(owners)] = table[owners, positions // size] * size + positions % size


def gather_block_table_cpu(table, output, rows, *_):
    output[: len(rows)] = table[rows]


def prepare_prefill_inputs_cpu(inputs, _, rows, starts, tokens, __, computed):
    places = _positions(rows, starts, computed)
    inputs[: len(places[0])] = tokens[places]


def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    own = _positions(rows, starts, computed)[1]
    positions[: len(own)] = own
    lengths.zero_()[: len(rows)] = computed[rows] + starts[: len(rows) + 1].diff()


def combine_sampled_and_draft_tokens_cpu(inputs, rows, last_sampled, starts, lengths, prompt_lengths, *_):
    ends, decoding = starts[1 : len(rows) + 1].long() - 1, lengths[: len(rows)] > prompt_lengths[rows]
    inputs[ends[decoding]] = last_sampled.flatten()[rows[decoding]].to(inputs.dtype)
    return ends


def get_prompt_logprobs_token_ids_cpu(_, starts, rows, computed, tokens):
    owners, positions = _positions(rows, starts, computed)
    return tokens[owners, (positions + 1).clamp_max(tokens.shape[1] - 1)].long()


def apply_logit_bias_cpu(logits, rows, _, counts, allowed, *__):
    for own, row in zip(logits, rows.tolist(), strict=True):
        if counts[row]:
            own[~torch.isin(torch.arange(len(own)), allowed[row, : counts[row]])] = -torch.inf


def gumbel_sample_cpu(logits, rows, temperatures, seeds, positions, apply_temperature, *_):
    scores = logits.to(torch.float64, copy=True)
    for own, row, position in zip(scores, rows.tolist(), positions.tolist(), strict=True):
        if temperatures[row]:
            own /= temperatures[row] if apply_temperature else 1
            own += torch.from_numpy(np.random.default_rng([int(seeds[row]) % 2**64, position]).gumbel(size=len(own)))
    return scores.argmax(-1)


def post_update_cpu(rows, computed, last_sampled, _, sampled, counts, rejected, starts, tokens, lengths):
    for place, row in enumerate(rows.tolist()):
        if counts[place]:
            last_sampled[row] = tokens[row, lengths[row]] = sampled[place, 0]
            lengths[row] += 1
        computed[row] += starts[place + 1] - starts[place] - rejected[place]
