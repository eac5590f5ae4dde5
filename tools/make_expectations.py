"""Regenerates tests/data/*.npz with transformers. It needs torch and transformers, and not Paddle:

python -m tools.make_expectations [tiny] [real] [layer] [quantized] [TINY_MODEL ...]

The name of a tiny model updates only that model's part of the file.
`quantized` also needs the libraries that tools/quantization_libraries.py lists.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    LlamaConfig,
)
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from tests.support import a8w8, real_models, tiny_models
from tools import quantization_libraries


def load_oracle(name_or_folder: str | Path, dtype: str = "float32") -> Any:
    has_towers = hasattr(AutoConfig.from_pretrained(name_or_folder), "text_config")
    auto = AutoModelForImageTextToText if has_towers else AutoModelForCausalLM
    model, report = auto.from_pretrained(
        name_or_folder, dtype=dtype, output_loading_info=True, experts_implementation="eager"
    )
    odd_keys = {*report["missing_keys"], *report["unexpected_keys"]}
    if has_towers:  # the tiny models have only a stub of them
        odd_keys = {key for key in odd_keys if "language_model." in key or "lm_head." in key}
    if odd_keys:
        raise ValueError(f"transformers did not load {name_or_folder} whole: {report}")
    return model.eval().requires_grad_(False)


def simulate_a8w8(model: Any) -> Any:
    def quantized(layer: Any, inputs: Any, _: Any) -> Any:
        output = a8w8.linear(inputs[0].numpy(), layer.weight.numpy())
        return torch.tensor(output, dtype=torch.float32)

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(quantized)
    return model


def logits(model: Any, token_ids: list[int]) -> np.ndarray:
    return model(torch.tensor([token_ids])).logits[0].float().numpy()


def greedy(model: Any, token_ids: list[int], count: int) -> np.ndarray:
    prompt = torch.tensor([token_ids])
    answer = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=count,
        eos_token_id=None,
    )
    return answer[0, len(token_ids) :].numpy()


def chat_ids(tokenizer: Any, messages: list[dict[str, str]], **options: Any) -> list[int]:
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **options
    )


def tiny_model(name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as root:
        folder = tiny_models.write(name, Path(root))
        model, prompt = load_oracle(folder), tiny_models.PROMPT
        exact = logits(model, prompt)[tiny_models.STORED_POSITIONS]
        found = {"logits": exact, "greedy": greedy(model, prompt, tiny_models.GREEDY_TOKENS)}
        for dtype in ("float16", "bfloat16"):
            rounded = logits(load_oracle(folder, dtype), prompt)[tiny_models.STORED_POSITIONS]
            found[f"{dtype}_error"] = np.median(np.abs(rounded - exact))
    return {f"{name}.{key}": value for key, value in found.items()}


def tiny() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in tiny_models.CONFIGS:
        found |= tiny_model(name)
    with tempfile.TemporaryDirectory() as root:
        folder = tiny_models.write("llama3", Path(root))
        model = simulate_a8w8(load_oracle(folder))
        found["llama3.a8w8_logits"] = [logits(model, [token]) for token in tiny_models.PROMPT[:8]]
        found["chat"] = chat_ids(
            AutoTokenizer.from_pretrained(folder), tiny_models.CHAT, tools=tiny_models.CHAT_TOOLS
        )
    for name, config in tiny_models.LONG_CONTEXT_CONFIGS.items():
        rope = LlamaRotaryEmbedding(LlamaConfig(**config))
        rotation = rope(torch.zeros(1), torch.tensor([[131071]]))
        found[f"frequencies.{name}"] = rope.inv_freq.numpy()
        found[f"rope.{name}"] = np.concatenate([half[0, 0, :64].numpy() for half in rotation])
    return found


def real() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, model_id in real_models.MODELS.items():
        model, tokenizer = load_oracle(model_id), AutoTokenizer.from_pretrained(model_id)
        passage = tokenizer.encode(real_models.PASSAGE.read_text())[: real_models.PASSAGE_TOKENS]
        logprobs = real_models.log_softmax(logits(model, passage))
        likeliest = np.argsort(-logprobs, axis=-1)[:, : real_models.STORED_TOKENS]
        found[f"{name}.passage"] = passage
        found[f"{name}.likeliest"] = likeliest.astype(np.uint32)
        found[f"{name}.logprobs"] = real_models.coarsen(logprobs, likeliest).astype(np.float32)
        for index, messages in enumerate(real_models.chats(name)):
            found[f"{name}.chat{index}"] = prompt = chat_ids(tokenizer, messages)
            found[f"{name}.answer{index}"] = greedy(model, prompt, real_models.ANSWER_TOKENS)
    return found


def layer() -> dict[str, Any]:
    """NemotronH's latent MoE block, with its shared expert zeroed."""
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHConfig, NemotronHMoE

    torch.manual_seed(0)
    sizes = {"hidden_size": 20, "moe_intermediate_size": 13, "moe_latent_size": 6}
    routing = {"n_routed_experts": 8, "num_experts_per_tok": 3, "routed_scaling_factor": 2.5}
    block = NemotronHMoE(NemotronHConfig(**sizes, **routing, experts_implementation="eager"))
    torch.nn.init.zeros_(block.shared_experts.down_proj.weight)
    leaves = {
        "router": block.gate.weight,
        "gate_up": block.experts.up_proj,
        "down": block.experts.down_proj,
        "descend": block.fc1_latent_proj.weight,
        "ascend": block.fc2_latent_proj.weight,
    }
    for weight in leaves.values():
        torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    leaves["x"] = torch.randn(2, 9, 20, requires_grad=True)
    y = block(leaves["x"])
    y.square().sum().backward()
    found = leaves | {f"{name}.gradient": leaf.grad for name, leaf in leaves.items()} | {"y": y}
    return {name: tensor.detach().numpy() for name, tensor in found.items()}


def quantized() -> dict[str, Any]:
    """One matrix in each format: its safetensors file, its settings and its decoded values."""
    found: dict[str, Any] = {}
    values = np.random.RandomState(0).standard_normal((32, 64)).astype(np.float32)
    for name, format in quantization_libraries.formats().items():
        # GPTQ's and AWQ's packers take outputs by 32. For the others, 12 leave a word part full.
        outputs = 32 if format.settings["quant_method"] in ("gptq", "awq") else 12
        stored, decoded = format.pack("matrix.weight", values[:outputs])
        file = safetensors.torch.save({key: part.contiguous() for key, part in stored.items()})
        found[f"{name}.file"] = np.frombuffer(file, np.uint8)
        found[f"{name}.settings"] = json.dumps(format.settings).encode()
        found[f"{name}.values"] = decoded.detach().float().numpy()
    return found


if __name__ == "__main__":
    makers = {"tiny": tiny, "real": real, "layer": layer, "quantized": quantized}
    for kind in sys.argv[1:] or makers:
        if kind in makers:
            np.savez_compressed(tiny_models.DATA / f"{kind}_models.npz", **makers[kind]())
        else:
            updated = dict(tiny_models.expectations()) | tiny_model(kind)
            np.savez_compressed(tiny_models.DATA / "tiny_models.npz", **updated)
