import json
import threading
from pathlib import Path

import numpy as np
import pytest
from paddlenlp import transformers
from paddlenlp.generation import StoppingCriteriaList, TextIteratorStreamer
from paddlenlp.transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from paddle_moe import LLM, SamplingParams
from paddle_moe.ops.native import paddle
from paddle_moe.paddlenlp import disable, enable
from tests.paddlenlp_plugin import saved_models
from tests.paddlenlp_plugin.predictor_calls import Flags, Predictor
from tests.support import tiny_models
from tests.support.processes import COMMAND, execute

SCRIPT = Path(__file__).with_name("predictor_calls.py")
SOURCES = ["你好，世界", "It's", "The river and the town"]
IDS = paddle.to_tensor([[0, 0, 1, 70, 9], [1, 44, 300, 8, 21]])
MASK = (IDS != 0).astype("int64")
PADDED = {"attention_mask": MASK, "position_ids": (MASK.cumsum(1) - 1).clip(0)}


@pytest.fixture(autouse=True)
def enabled():
    enable()
    yield
    disable()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return str(folder), saved_models.with_tokenizer(folder)


@pytest.fixture
def model(saved):
    return AutoModelForCausalLM.from_pretrained(saved[0], dtype="float32")


@pytest.mark.parametrize(
    ("family", "tokenizer", "turns"),
    [("Llama", "llama2", None), ("Llama", "llama2", saved_models.TURNS), ("Qwen2", "qwen2", None)],
)
def test_the_predictors_calls_give_what_they_give_in_paddlenlp(tmp_path, family, tokenizer, turns):
    saved_models.with_tokenizer(tmp_path, family, tokenizer, turns)
    flags = Flags(str(tmp_path), src_length=100)
    ours = Predictor(flags)
    disable()
    stock = Predictor(flags)
    assert type(ours.model).__module__.startswith("paddle_moe.")
    assert type(stock.model).__name__ == f"{family}ForCausalLM"
    sources = SOURCES + ([[["one", "two"], ["three", ""]]] if turns else [])
    assert ours.predict(sources) == stock.predict(sources)

    def streamed(predictor):
        streamer = TextIteratorStreamer(predictor.tokenizer, timeout=30, skip_special_tokens=True)
        arguments = predictor.arguments(SOURCES[:1]) | {"streamer": streamer}
        threading.Thread(target=predictor.model.generate, kwargs=arguments).start()
        return list(streamer)

    assert streamed(ours) == streamed(stock)


@pytest.mark.parametrize("name", ["kimi_k25", "qwen3_5_moe", "gpt_oss", "phi3"])
def test_the_predictors_calls_on_newer_families(tmp_path, name):
    folder = tiny_models.write(name, tmp_path)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tiny_models.EOS}))
    chats = [[{"role": "user", "content": source}] for source in SOURCES]
    llm = LLM(folder, dtype="float32")
    expected = [llm.chat(chat, SamplingParams(12)).text for chat in chats]
    assert Predictor(Flags(str(folder), src_length=100)).predict(SOURCES) == expected


def test_a_nested_config_is_that_of_the_text_model(model_folder):
    folder = str(model_folder("kimi_k25"))
    config = AutoConfig.from_pretrained(folder)
    assert (config.model_type, config.n_routed_experts) == ("kimi_k2", 12)
    with pytest.raises(NotImplementedError, match="changing num_experts_per_tok"):
        AutoModelForCausalLM.from_pretrained(folder, num_experts_per_tok=2)


def test_a_family_that_paddlenlp_does_not_know(model_folder, tmp_path):
    folder = str(model_folder("granite"))
    config, tokenizer = AutoConfig.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert (config.model_type, config.get("num_local_experts")) == ("granitemoe", 7)
    model = AutoModelForCausalLM.from_pretrained(folder, config=config, use_flash_attention=True)
    ids, _ = model.generate(**tokenizer("Hello", return_tensors="pd"), max_length=9)
    assert ids.tolist() == [LLM(folder).generate("Hello", SamplingParams(9))[0].token_ids]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"trunc_input": False},
        {"max_new_tokens": 20, "max_length": 3},
        {"decode_strategy": "sampling", "top_k": 1, "temperature": 0.7, "num_return_sequences": 2},
        {"stopping_criteria": StoppingCriteriaList([lambda ids, _: ids.shape[1] > 7])},
    ],
)
def test_ids_and_scores_equal_paddlenlps(saved, model, options):
    first = saved[1].generate(IDS, **PADDED, max_new_tokens=4)[0]
    ends = {"eos_token_id": [[int(first[0, 2])], 499], "pad_token_id": 5, "max_new_tokens": 8}
    actual = model.generate(IDS, **PADDED, **ends | options)
    expected = saved[1].generate(IDS, **PADDED, **ends | options)
    assert actual[0].tolist() == expected[0].tolist() and actual[0].dtype == paddle.int64
    assert actual[1].shape == expected[1].shape
    np.testing.assert_allclose(actual[1].numpy(), expected[1].numpy(), atol=1e-4)


def test_penalty_and_minimum_length_equal_paddlenlps(saved, model):
    inputs = {"input_ids": IDS[1:], "attention_mask": MASK[1:]}
    end = int(model.generate(**inputs, max_new_tokens=1)[0])
    for options in ({"repetition_penalty": 0.6}, {"eos_token_id": end, "min_new_tokens": 3}):
        actual, expected = (m.generate(**inputs, **options) for m in (model, saved[1]))
        assert actual[0].tolist() == expected[0].tolist()
        np.testing.assert_allclose(actual[1].numpy(), expected[1].numpy(), atol=1e-4)


def test_without_a_mask_the_left_padding_is_found(model):
    assert model.generate(IDS)[0].tolist() == model.generate(IDS, **PADDED)[0].tolist()


def test_paddles_seed_makes_sampling_repeatable(model):
    def sampled(seed):
        paddle.seed(seed)
        return model.generate(IDS[1:], decode_strategy="sampling", num_return_sequences=2)[
            0
        ].tolist()

    assert sampled(1) == sampled(1) != sampled(2)
    assert sampled(1)[0] != sampled(1)[1]


def test_forward_gives_the_logits(saved, model):
    real = MASK.numpy() == 1
    actual, expected = (
        m(IDS, **PADDED, return_dict=True).logits.numpy() for m in (model, saved[1])
    )
    np.testing.assert_allclose(actual[real], expected[real], atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"decode_strategy": "beam_search"},
        {"no_repeat_ngram_size": 2},
        {"forced_eos_token_id": 0},
        {"logits_processors": [print]},
        {"inputs_embeds": paddle.zeros([2, 5, 60])},
        {"position_ids": IDS},
    ],
)
def test_what_generate_cannot_do_is_named_and_ends_the_stream(saved, model, options):
    streamer = TextIteratorStreamer(AutoTokenizer.from_pretrained(saved[0]), timeout=5)
    with pytest.raises(NotImplementedError, match=next(iter(options))):
        model.generate(IDS, streamer=streamer, **options)
    assert "".join(streamer) == ""


def test_what_loading_cannot_do_is_named(saved, model):
    with pytest.raises(NotImplementedError, match="paddle-moe run"):
        Predictor(Flags(saved[0], inference_model=True))
    changed = AutoConfig.from_pretrained(saved[0], rope_theta=7.0)
    assert isinstance(changed, transformers.LlamaConfig)
    for options, name in (({"config": changed}, "rope_theta"), ({"variant": "x"}, "variant")):
        with pytest.raises(NotImplementedError, match=name):
            AutoModelForCausalLM.from_pretrained(saved[0], **options)
    with pytest.raises(AttributeError, match=r"named_sublayers.*accelerate"):
        model.named_sublayers()


def test_other_families_are_left_to_paddlenlp(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    transformers.GPTForCausalLM(transformers.GPTConfig(**sizes)).save_pretrained(str(tmp_path))
    assert type(AutoConfig.from_pretrained(str(tmp_path))) is transformers.GPTConfig
    assert type(AutoModelForCausalLM.from_pretrained(str(tmp_path))) is transformers.GPTForCausalLM


def test_run_handles_the_fused_inference_flags(tmp_path):
    saved_models.with_tokenizer(tmp_path, "Mixtral")
    fused = ["--inference_model", "--block_attn", "1", "--quant_type=a8w8", "--mode", "static"]
    flags = ["--max_length", "5", *fused, "--model_name_or_path", tmp_path, "--dtype", "float16"]
    done = execute([*COMMAND, "run", SCRIPT, *flags])
    llm = LLM(tmp_path, dtype="float16", quant_type="a8w8")
    answers = llm.generate(["你好", "It's"], SamplingParams(5))
    texts = [llm.tokenizer.decode(answer.token_ids) for answer in answers]
    assert json.loads(done.stdout.splitlines()[-1]) == ["a8w8", texts]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([SCRIPT, "--lora_path", "x"], "--lora_path x is not supported"),
        ([SCRIPT, "--quant_type", "a8w8c8"], "a8w8c8"),
        (["absent.py"], "there is no script absent.py"),
    ],
)
def test_run_refuses_by_name(arguments, message):
    done = execute([*COMMAND, "run", *arguments], check=False)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr
