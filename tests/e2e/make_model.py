"""Writes SmolLM2-135M-Instruct as a GGUF file, without needing torch.

The weights are F32, with which llama.cpp gives the same text whether or not the prompt was cached.

Usage: make_model.py OUT.gguf
"""

import json
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_json(name: str) -> dict[str, Any]:
    return json.loads(Path(hf_hub_download(REPO, name)).read_text(encoding="utf-8"))


def tensors() -> Iterator[tuple[str, np.ndarray]]:
    """Reads the safetensors file directly, because numpy has no bfloat16."""
    raw = Path(hf_hub_download(REPO, "model.safetensors")).read_bytes()
    (header_size,) = struct.unpack_from("<Q", raw)
    data = memoryview(raw)[8 + header_size :]
    for name, tensor in json.loads(raw[8 : 8 + header_size]).items():
        if name == "__metadata__":
            continue
        if tensor["dtype"] != "BF16":
            raise ValueError(f"{name} is {tensor['dtype']}, not BF16")
        start, end = tensor["data_offsets"]
        widened = np.frombuffer(data[start:end], np.uint16).astype(np.uint32) << 16
        yield name, widened.view(np.float32).reshape(tensor["shape"])


def add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_name(REPO)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])


def add_tokenizer(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    tokenizer = load_json("tokenizer.json")
    ids = tokenizer["model"]["vocab"]
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(len(ids))])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(load_json("tokenizer_config.json")["chat_template"])


def add_weights(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, weights in tensors():
        # ggml interleaves the two rotary halves of each head.
        heads = rotated.get(name.split(".")[-2])
        laid_out = weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2) if heads else weights
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), laid_out.reshape(weights.shape))


def main(path: str) -> None:
    config, writer = load_json("config.json"), gguf.GGUFWriter(path, "llama")
    for add in (add_shape, add_tokenizer, add_weights):
        add(writer, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(sys.argv[1])
