"""A script that makes the calls of PaddleNLP's predictor.py, and knows nothing of paddle_moe."""

import json
from dataclasses import dataclass

import paddle
from paddlenlp.generation import GenerationConfig
from paddlenlp.trainer import PdArgumentParser
from paddlenlp.transformers import (
    AutoConfig,
    AutoInferenceModelForCausalLM,
    AutoModelForCausalLM,
    AutoTokenizer,
)
from paddlenlp.trl import llm_utils


@dataclass
class Flags:
    model_name_or_path: str
    dtype: str = "float32"
    src_length: int = 24
    max_length: int = 12
    decode_strategy: str = "greedy_search"
    repetition_penalty: float = 1.0
    chat_template: str = None
    inference_model: bool = False


class Predictor:
    def __init__(self, flags):
        self.flags, name = flags, flags.model_name_or_path
        self.tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        llm_utils.init_chat_template(self.tokenizer, name, flags.chat_template)
        config = AutoConfig.from_pretrained(name)
        assert flags.src_length + flags.max_length <= llm_utils.get_model_max_position_embeddings(
            config
        )
        rank, degree = llm_utils.init_dist_env()
        config.tensor_parallel_rank, config.tensor_parallel_degree = rank, degree
        loader = AutoInferenceModelForCausalLM if flags.inference_model else AutoModelForCausalLM
        self.model = loader.from_pretrained(
            name,
            dtype=flags.dtype,
            use_flash_attention=False,
            tensor_parallel_degree=degree,
            tensor_parallel_rank=rank,
            tensor_parallel_output=False,
        )
        self.model.eval()
        self.generation_config = GenerationConfig.from_pretrained(name)

    def arguments(self, sources):
        tokenizer, is_plain = self.tokenizer, self.tokenizer.chat_template is None
        if not is_plain:
            sources = [tokenizer.apply_chat_template(source, tokenize=False) for source in sources]
        inputs = tokenizer(
            sources,
            max_length=self.flags.src_length,
            truncation=True,
            return_position_ids=True,
            truncation_side="left",
            return_tensors="pd",
            padding=True,
            add_special_tokens=is_plain,
        )
        return {
            **inputs,
            "max_new_tokens": self.flags.max_length,
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": llm_utils.get_eos_token_id(tokenizer, self.generation_config),
            "pad_token_id": tokenizer.pad_token_id,
            "decode_strategy": self.flags.decode_strategy,
            "temperature": 1.0,
            "top_k": 0,
            "top_p": 0.0,
            "repetition_penalty": self.flags.repetition_penalty,
        }

    @paddle.no_grad()
    def predict(self, sources):
        ids, _ = self.model.generate(**self.arguments(sources))
        return self.tokenizer.batch_decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


if __name__ == "__main__":
    [parsed] = PdArgumentParser(Flags).parse_args_into_dataclasses()
    paddle.set_device("cpu")
    paddle.set_default_dtype(parsed.dtype)
    paddle.utils.try_import("paddlenlp_ops")
    predictor = Predictor(parsed)
    print(json.dumps([predictor.model.llm.options.quant_type, predictor.predict(["你好", "It's"])]))
