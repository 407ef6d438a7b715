"""An SGLang model whose forward pass is the stand-in. SGLang's own runner and sampler are used.

Token ids are kept in SGLang's own KV cache, and the next token is worked out from what the request's slots hold. So a
wrong hit in the radix cache, or a failed transfer between engines, changes the answer.
"""

import os

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.forward_context import get_req_to_token_pool, get_token_to_kv_pool
from standin import StandIn

if "UCX_TLS" in os.environ:
    from sglang.srt.disaggregation.nixl import transport

    # SGLang tells NIXL that its KV cache is on a GPU, whatever the device.
    transport._mem_kind = lambda _: "DRAM"


class LlamaForCausalLM(torch.nn.Module):
    def __init__(self, config, **_):
        super().__init__()
        self.config, self.standin = config, StandIn(config.name_or_path)

    def load_weights(self, weights):
        pass

    def forward(self, input_ids, positions, forward_batch, **_):
        self.standin.take_time(len(input_ids))
        slots = get_token_to_kv_pool().get_key_buffer(0).view(torch.int32)[:, 0, 0]
        slots[forward_batch.out_cache_loc] = input_ids.int()
        table = get_req_to_token_pool().req_to_token
        logits = torch.full((forward_batch.batch_size, self.config.vocab_size), -50.0)
        requests = zip(forward_batch.req_pool_indices, forward_batch.seq_lens, strict=False)
        for row, (request, length) in enumerate(requests):
            logits[row, self.standin.next(slots[table[request, :length]].tolist())] = 0
        return LogitsProcessorOutput(next_token_logits=logits)


EntryClass = LlamaForCausalLM
