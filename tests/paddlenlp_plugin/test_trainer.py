"""PaddleNLP's own Trainer on an accelerated model, and the result through `LLM`."""

import numpy as np
import pytest
from paddlenlp.trainer import Trainer, TrainingArguments

from paddle_moe import LLM, SamplingParams
from paddle_moe.ops.native import paddle
from paddle_moe.paddlenlp import accelerate
from tests.paddlenlp_plugin import stock_models
from tests.paddlenlp_plugin.saved_models import stock_logits

CYCLE = list(range(5, 17))


def trainer_for(model, folder, steps=40, **options):
    windows = [np.roll(CYCLE, shift) for shift in range(12)]
    examples = [{"input_ids": window[:-1], "labels": window[1:]} for window in windows]
    arguments = TrainingArguments(
        str(folder),
        max_steps=steps,
        learning_rate=0.01,
        device="cpu",
        per_device_train_batch_size=12,
        disable_tqdm=True,
        report_to=[],
        lr_scheduler_type="constant",
        **options,
    )
    return Trainer(model, args=arguments, train_dataset=examples)


@pytest.mark.parametrize("options", [{}, {"recompute": True, "unified_checkpoint": True}], ids=str)
@pytest.mark.parametrize("family", ["Mixtral", "Qwen2Moe"])
def test_train_save_and_serve(tmp_path, family, options):
    model = accelerate(stock_models.build(family))
    before = stock_models.arrays(model.state_dict())
    trainer = trainer_for(model, tmp_path, **options)
    trainer.train()
    trainer.save_model()
    model.eval()
    after = stock_models.arrays(model.state_dict())
    assert all((before[name] != after[name]).any() for name in before if ".experts." in name)
    llm = LLM(tmp_path, dtype="float32")
    np.testing.assert_allclose(llm.logits(CYCLE), stock_logits(model, CYCLE), atol=1e-3)
    assert llm.generate(CYCLE[:3], SamplingParams(6))[0].token_ids == CYCLE[3:9]


@pytest.mark.parametrize("unified", [False, True])
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, unified):
    logits = []
    for seed, checkpoint in enumerate([None, str(tmp_path / "0/checkpoint-2")]):
        with paddle.utils.unique_name.guard():  # as in a new process
            model = accelerate(stock_models.build("Mixtral", seed=seed))
            options = {"save_steps": 2, "unified_checkpoint": unified}
            trainer_for(model, tmp_path / str(seed), 4, **options).train(checkpoint)
        logits.append(stock_logits(model, CYCLE))
    np.testing.assert_allclose(*logits, atol=1e-4)
