"""A vLLM worker whose model step is the stand-in.

Its KV cache holds token ids, and the next token is worked out from what the request's blocks hold.
So a wrong hit in the prefix cache, or a failed transfer between engines, changes the answer.
"""

from dataclasses import dataclass

import torch
from standin import StandIn
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.distributed.kv_transfer import (
    ensure_kv_transfer_initialized,
    ensure_kv_transfer_shutdown,
    get_kv_transfer_group,
    has_kv_transfer_group,
)
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import get_kv_connector
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

LAYER = "model.layers.0.self_attn.attn"


@dataclass
class Request:
    tokens: list[int]
    blocks: list[int]
    computed: int


class Worker(WorkerBase):
    def init_device(self):
        self.requests = {}
        if self.kv_transfer_config:
            init_distributed_environment(1, 0, self.distributed_init_method, 0, "gloo")
            ensure_model_parallel_initialized(1, 1)

    def load_model(self, **_):
        self.model = StandIn(self.model_config.model)

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_layer_configs(self):
        spec = AttentionSpec(block_size=self.cache_config.block_size, num_kv_heads=1, head_size=32, dtype=torch.float32)
        return {LAYER: FullAttentionManager.layer_config(spec)}

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes or 16 << 20

    def initialize_from_config(self, config):
        self.cache_config.num_gpu_blocks = config.num_blocks
        ensure_kv_transfer_initialized(self.vllm_config, config)
        caches = allocate_kv_cache(config, torch.device("cpu"), self.cache_config.get_resolved_kv_cache_layout())
        self.slots = caches[LAYER].numpy()[:, 0, :, 0]
        self.connector = get_kv_connector(self.vllm_config, config, caches, None)

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def get_kv_connector_handshake_metadata(self):
        metadata = has_kv_transfer_group() and get_kv_transfer_group().get_handshake_metadata()
        return {(0, 0): metadata} if metadata else None

    def execute_model(self, step):
        self.follow(step)
        self.connector.handle_preemptions(step)
        if not step.total_num_scheduled_tokens:
            return self.connector.no_forward(step)
        self.connector.pre_forward(step)
        self.model.take_time(step.total_num_scheduled_tokens)
        sampled = [self.advance(self.requests[name], count) for name, count in step.num_scheduled_tokens.items()]
        self.connector.finish_forward()
        output = ModelRunnerOutput(req_ids=list(step.num_scheduled_tokens), sampled_token_ids=sampled)
        output.kv_connector_output = self.connector.post_forward(step.finished_req_ids)
        if take := self.connector.transfer_results_taker():
            take(output)
        return output

    def follow(self, step):
        for name in step.finished_req_ids:
            self.requests.pop(name, None)
        for new in step.scheduled_new_reqs:
            self.requests[new.req_id] = Request(
                list(new.prefill_token_ids), list(new.block_ids[0]), new.num_computed_tokens
            )
        old = step.scheduled_cached_reqs
        for name, blocks, computed in zip(old.req_ids, old.new_block_ids, old.num_computed_tokens, strict=False):
            self.requests[name].blocks += blocks[0] if blocks else []
            self.requests[name].computed = computed

    def advance(self, request, count):
        end = request.computed + count
        for position in range(request.computed, end):
            block, offset = divmod(position, self.slots.shape[1])
            self.slots[request.blocks[block], offset] = request.tokens[position]
        if end < len(request.tokens):
            return []
        request.tokens.append(self.model.next(self.slots[request.blocks].ravel()[:end].astype(int).tolist()))
        return request.tokens[-1:]

    def probe_forward(self):
        pass

    def execute_dummy_batch(self):
        pass

    def reset_encoder_cache(self):
        pass

    def shutdown(self):
        ensure_kv_transfer_shutdown()
