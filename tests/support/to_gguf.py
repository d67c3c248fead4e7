"""Converts a Llama-shaped model from the Hugging Face hub for llama.cpp.

    to_gguf.py REPO FILE QUANTIZATION      # Q8_0 or Q4_0

It needs gguf, huggingface-hub, ml-dtypes and safetensors, and runs outside the project's venv.
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  Teaches numpy bfloat16.
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

repo, target, quantization = sys.argv[1:]


def read(name):
    return json.loads(Path(hf_hub_download(repo, name)).read_text(encoding="utf-8"))


config, tokenizer = read("config.json"), read("tokenizer.json")
heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

writer = gguf.GGUFWriter(target, "llama")
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_block_count(config["num_hidden_layers"])
writer.add_head_count(heads["q_proj"])
writer.add_head_count_kv(heads["k_proj"])
writer.add_rope_freq_base(config["rope_theta"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
tokens = sorted(vocabulary, key=vocabulary.get)
special = {token["content"] for token in tokenizer["added_tokens"]}
kinds = gguf.TokenType
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(tokens)
writer.add_token_types([kinds.CONTROL if token in special else kinds.NORMAL for token in tokens])
writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
writer.add_bos_token_id(config["bos_token_id"])
writer.add_eos_token_id(config["eos_token_id"])
writer.add_add_bos_token(False)
writer.add_chat_template(read("tokenizer_config.json")["chat_template"])

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
tensors = safe_open(hf_hub_download(repo, "model.safetensors"), "numpy")
for name in tensors.offset_keys():  # One at a time, to spare memory.
    weights = tensors.get_tensor(name).astype(np.float32)
    if count := heads.get(name.split(".")[-2]):
        # llama.cpp rotates neighbouring pairs, where the hub's layout has two halves.
        halves = weights.reshape(count, 2, -1, weights.shape[1])
        weights = halves.swapaxes(1, 2).reshape(weights.shape)
    # The embeddings are also the output layer, which suffers most from few bits.
    matrix_kind = "Q8_0" if "embed_tokens" in name else quantization
    kind = gguf.GGMLQuantizationType[matrix_kind if weights.ndim == 2 else "F32"]
    new_name = names.get_name(name, try_suffixes=[".weight"])
    writer.add_tensor(new_name, gguf.quants.quantize(weights, kind), raw_dtype=kind)

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
