"""LoRA, and whatever else changes an accelerated model through the entries of its state dict."""

import copy
import re

import numpy as np
import pytest
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.transformers.model_utils import faster_set_state_dict

from paddle_moe.ops.native import paddle
from paddle_moe.paddlenlp import accelerate
from tests.paddlenlp_plugin.saved_models import stock_logits
from tests.paddlenlp_plugin.stock_models import arrays, build, moe_forward

IDS = [1, 7, 52, 9, 9, 30, 4, 18, 41, 3, 25]
ATTENTION = [".*q_proj", ".*v_proj"]
ENTRY = "qwen2_moe.layers.1.mlp.experts.3.up_proj.weight"
ORDERS = {
    "accelerate first": lambda model, config: LoRAModel(accelerate(model), config),
    "LoRA first": lambda model, config: (LoRAModel(model, config), accelerate(model))[0],
    "accelerate the wrapper": lambda model, config: accelerate(LoRAModel(model, config)),
}


def train(model, optimizer=None):
    optimizer = optimizer or paddle.optimizer.AdamW(0.02, parameters=model.parameters())
    ids = paddle.to_tensor([IDS])
    for _ in range(3):
        logits = model(input_ids=ids, attention_mask=paddle.ones_like(ids))[0]
        paddle.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:]).backward()
        optimizer.step()
        optimizer.clear_grad()


def assert_serves(model, state):
    expected, _ = moe_forward(model.config, state, IDS)
    np.testing.assert_allclose(stock_logits(model, IDS), expected, atol=1e-3)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("family", "targets", "also_trained", "stays_stacked"),
    [
        ("Qwen2Moe", ATTENTION, None, True),
        ("Qwen2Moe", ATTENTION, r".*\.experts\..*down_proj.*", True),
        ("Qwen2Moe", ATTENTION, r".*\.experts\.[0-3]\.gate_proj.*", False),
        ("Qwen2Moe", [".*up_proj", ".*down_proj"], None, False),
        ("Mixtral", [*ATTENTION, ".*w1"], None, False),
    ],
)
def test_lora_trains_what_it_saves(tmp_path, order, family, targets, also_trained, stays_stacked):
    config = LoRAConfig(
        target_modules=targets, r=2, trainable_modules=also_trained and [also_trained]
    )
    stock = LoRAModel(build(family), config)
    stock.mark_only_lora_as_trainable()
    model = ORDERS[order](build(family), config)
    model.mark_only_lora_as_trainable()
    assert list(model.get_trainable_state_dict()) == list(stock.get_trainable_state_dict())
    names = [name for name, _ in model.named_parameters()]
    assert any(name.endswith("experts.gate_up") for name in names) == stays_stacked

    before = arrays(model.model.state_dict())
    train(model)
    after = arrays(model.model.state_dict())
    changed = {name for name in before if (before[name] != after[name]).any()}
    assert changed <= set(stock.get_trainable_state_dict())
    for pattern in filter(None, [*(f"{target}.lora_B" for target in targets), also_trained]):
        assert any(re.fullmatch(pattern, name) for name in changed)

    model.save_pretrained(str(tmp_path))
    reloaded = LoRAModel.from_pretrained(accelerate(build(family)), str(tmp_path))
    np.testing.assert_allclose(
        stock_logits(reloaded.model, IDS), stock_logits(model.model, IDS), atol=1e-5
    )
    for name in [name for name in after if name.endswith("lora_A")]:
        update = after[name] @ after[name.replace("lora_A", "lora_B")]
        after[name.replace("lora_A", "weight")] += config.lora_alpha / config.r * update
    assert_serves(model.model, after)


@pytest.mark.parametrize("keeps_entry", [False, True])
@pytest.mark.parametrize(
    "double",
    [
        lambda entry: entry.scale_(2.0),
        lambda entry: entry.copy_(2 * entry, True),
        lambda entry: entry.__setitem__(slice(None), 2 * entry),
        lambda entry: paddle.assign(2 * entry, entry),
    ],
)
def test_a_change_to_an_entry_reaches_the_model(double, keeps_entry):
    model = accelerate(build("Qwen2Moe"))
    state, entry = arrays(model.state_dict()), model.state_dict()[ENTRY]
    double(entry)
    if not keeps_entry:
        del entry
    assert_serves(model, state | {ENTRY: 2 * state[ENTRY]})


def test_the_trainers_fast_loading_reaches_the_model():
    model, state = accelerate(build("Qwen2Moe")), build("Qwen2Moe", seed=1).state_dict()
    expected = arrays(state)
    assert faster_set_state_dict(model, state) == []
    assert_serves(model, expected)


def test_an_old_state_dict_and_copies_change_nothing(tmp_path):
    model = accelerate(build("Qwen2Moe"))
    old = model.state_dict()
    before, twin = arrays(old), copy.deepcopy(model)
    paddle.save({"model": old, "step": 1}, str(tmp_path / "saved"))
    train(model)
    after = arrays(model.state_dict())
    copy.deepcopy(old)[ENTRY].scale_(0.0)
    del old
    assert (after[ENTRY] != before[ENTRY]).any()
    assert_serves(model, after)
    assert_serves(twin, before)
    saved = paddle.load(str(tmp_path / "saved"))["model"]
    np.testing.assert_array_equal(saved[ENTRY].numpy(), before[ENTRY])


def test_an_in_place_op_on_an_old_entry_keeps_the_training_since():
    model = accelerate(build("Qwen2Moe"))
    old, other = model.state_dict()[ENTRY], model.state_dict()[ENTRY]
    train(model)
    state = arrays(model.state_dict())
    old.scale_(2.0)
    other.scale_(3.0)
    assert_serves(model, state | {ENTRY: 6 * state[ENTRY]})


def test_an_optimizer_from_before_the_experts_were_separated_raises():
    model = accelerate(build("Qwen2Moe"))
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    model.state_dict()[ENTRY].stop_gradient = True
    with pytest.raises(RuntimeError, match="build the optimizer again"):
        train(model, optimizer)
