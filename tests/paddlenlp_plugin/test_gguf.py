import pytest
from paddlenlp.generation import GenerationConfig
from paddlenlp.transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from paddle_moe.config import CheckpointError
from paddle_moe.ops.native import paddle
from paddle_moe.paddlenlp import disable, enable
from paddle_moe.text.tokenizer import Tokenizer
from tests.support import gguf_files, tiny_models


@pytest.fixture(autouse=True)
def enabled():
    enable()
    yield
    disable()


@pytest.mark.parametrize("name", ["llama3", "mixtral", "granite"])
def test_the_auto_classes_load_a_gguf_file(tmp_path, name):
    path = str(gguf_files.write(tmp_path / "a.gguf", *gguf_files.convert(name)))
    assert AutoConfig.from_pretrained(path).hidden_size == 72
    assert GenerationConfig.from_pretrained(path).eos_token_id == tiny_models.EOS
    tokenizer = AutoTokenizer.from_pretrained(path)
    tokenizer.save_pretrained(tmp_path / "saved")
    assert tokenizer("a qq")["input_ids"] == Tokenizer(tmp_path / "saved").encode("a qq")

    model = AutoModelForCausalLM.from_pretrained(path, dtype="float32")
    ids, _ = model.generate(paddle.to_tensor([tiny_models.PROMPT]), max_new_tokens=3)
    assert ids[0].tolist() == tiny_models.expectations()[f"{name}.greedy"][:3].tolist()


def test_a_faulty_file_is_not_left_to_paddlenlp(tmp_path):
    (path := tmp_path / "a.gguf").write_text("text")
    with pytest.raises(CheckpointError, match="damaged GGUF header"):
        AutoModelForCausalLM.from_pretrained(str(path))
