"""An `LLM` behind the interface of PaddleNLP's causal language models."""

import copy
from contextlib import closing
from typing import Any

import numpy as np
from paddlenlp.generation import GenerationConfig
from paddlenlp.transformers.model_outputs import CausalLMOutputWithPast

from paddle_moe.config import GENERATION_FILE, Config, ModelFolder
from paddle_moe.engine.llm import LLM
from paddle_moe.ops.native import paddle
from paddle_moe.paddlenlp.generation import GenerateOptions, as_array, by_step, real_tokens, refuse


def _refuse_unsupported(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        # No causal model reads token_type_ids, and the engine always uses a cache.
        if name not in ("token_type_ids", "use_cache") and value is not None and value is not False:
            raise refuse(name)


class ZooModelForCausalLM:
    """This is not a `paddle.nn.Layer`, on purpose. Its weights are packed, so code that would train
    or wrap them must fail, rather than find no parameters and carry on."""

    training = False

    def __init__(self, llm: LLM, config: Any, folder: ModelFolder) -> None:
        self.llm, self.config = llm, config
        stored = Config.read(folder / GENERATION_FILE, optional=True)
        self.generation_config = GenerationConfig(**dict(stored.items()))
        if not stored.items() or stored.get("_from_model_config"):
            self.generation_config = GenerationConfig.from_model_config(config)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(str(refuse(name)))

    def eval(self) -> "ZooModelForCausalLM":
        return self

    def forward(
        self,
        input_ids: Any,
        position_ids: Any = None,
        attention_mask: Any = None,
        *,
        return_dict: bool | None = None,
        **others: Any,
    ) -> Any:
        """Returns float32 logits, which are zero at padding."""
        _refuse_unsupported(others)
        ids = as_array("input_ids", input_ids)
        real = real_tokens(ids, attention_mask, position_ids)
        logits = np.zeros((*ids.shape, self.llm.limits.vocab_size), np.float32)
        for row, row_ids, keep in zip(logits, ids, real, strict=True):
            row[keep] = self.llm.logits(row_ids[keep])
        tensor = self.llm.device.tensor(logits)
        as_object = self.config.return_dict if return_dict is None else return_dict
        return CausalLMOutputWithPast(logits=tensor) if as_object else (tensor,)

    __call__ = forward

    def generate(
        self,
        input_ids: Any = None,
        generation_config: GenerationConfig | None = None,
        stopping_criteria: Any = None,
        streamer: Any = None,
        **arguments: Any,
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Returns (ids [batch, new tokens], scores [batch, 1]), as PaddleNLP's does."""
        try:
            given = copy.deepcopy(generation_config or self.generation_config)
            if "do_sample" in arguments:
                strategy = "sampling" if arguments.pop("do_sample") else "greedy_search"
                arguments.setdefault("decode_strategy", strategy)
            arguments = given.update(**arguments)
            options = GenerateOptions(given, self.config)
            prompts = self._prompts(input_ids, options, arguments)
            ids, real = (array.repeat(options.num_return_sequences, axis=0) for array in prompts)
            return self._generate(ids, real, options, stopping_criteria, streamer)
        finally:  # a reader in another thread would otherwise wait for ever after an error
            if streamer is not None:
                streamer.end()

    @staticmethod
    def _prompts(
        input_ids: Any, options: GenerateOptions, arguments: dict[str, Any]
    ) -> tuple[np.ndarray, np.ndarray]:
        mask, positions = (arguments.pop(key, None) for key in ("attention_mask", "position_ids"))
        _refuse_unsupported(arguments)
        ids = as_array("input_ids", [[options.bos_token_id]] if input_ids is None else input_ids)
        if mask is None and options.pad_token_id not in (None, *options.eos_token_ids):
            # Only leading pad ids count as padding, because the id may be a real token too.
            mask = np.cumsum(ids != options.pad_token_id, axis=1) > 0
        return ids, real_tokens(ids, mask, positions)

    def _generate(
        self, ids: np.ndarray, real: np.ndarray, options: GenerateOptions, stop: Any, streamer: Any
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        pad = next(i for i in (options.pad_token_id, *options.eos_token_ids, 0) if i is not None)
        sequences = [row[keep].tolist() for row, keep in zip(ids, real, strict=True)]
        rows = ids.tolist()
        score_sums, counts = np.zeros((2, len(ids), 1))

        def results(first: int) -> tuple[paddle.Tensor, paddle.Tensor]:
            return (
                paddle.to_tensor(np.array([row[first:] for row in rows], np.int64)),
                paddle.to_tensor(score_sums / counts).astype(paddle.get_default_dtype()),
            )

        with closing(self.llm.stream_tokens(sequences, options.seeded_params(len(ids)))) as tokens:
            for step in by_step(tokens, len(ids)):
                for index, token in enumerate(step):
                    rows[index].append(token.id if token else pad)
                    if token:
                        score_sums[index] += options.score(token, sequences[index])
                        counts[index] += 1
                        sequences[index].append(token.id)
                if streamer is not None:
                    streamer.put(paddle.to_tensor([row[-1:] for row in rows], place="cpu"))
                if stop and stop(*results(0)):
                    break
        return results(0 if options.keeps_prompt else ids.shape[1])
