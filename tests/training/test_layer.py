import copy

import numpy as np
import pytest

from paddle_moe.layers import MoE
from paddle_moe.ops.native import paddle
from tests.support import tiny_models
from tests.support.tensors import normal
from tests.training import naive

pytestmark = pytest.mark.also_on_device


def naive_gradients(layer, batches, seeds):
    """Returns the outputs, the balance loss, and the gradients of the batches' mean loss."""
    wide = {
        n: paddle.to_tensor(p.numpy().astype(float), stop_gradient=False)
        for n, p in layer.named_parameters()
    }
    x = paddle.to_tensor(np.concatenate(batches).astype(float), stop_gradient=False)
    y, balance = naive.moe_layer(x, layer.top_k, **wide)
    (
        (y * paddle.to_tensor(np.concatenate(seeds).astype(float))).sum() / len(batches) + balance
    ).backward()
    return (
        y.numpy(),
        float(balance),
        {name: t.grad.numpy() for name, t in (wide | {"x": x}).items()},
    )


@pytest.mark.parametrize("form", ["eager", "whole graph", "traced"])
@pytest.mark.parametrize("latent_size", [None, 5])
def test_output_balance_loss_and_gradients(rng, latent_size, form):
    layer = MoE(20, 12, 7, 3, latent_size=latent_size)
    call = layer if form == "eager" else paddle.jit.to_static(layer, full_graph=form != "traced")
    for tokens in (9, 4):
        values, seed = normal(rng, 2 * tokens, 20), normal(rng, 2 * tokens, 20)
        x = paddle.to_tensor(values, stop_gradient=False)
        y, balance = call(x.reshape([2, tokens, 20]), return_balance_loss=True)
        ((y.reshape(seed.shape) * paddle.to_tensor(seed)).sum() + balance).backward()
        expected, expected_balance, gradients = naive_gradients(layer, [values], [seed])
        np.testing.assert_allclose(y.numpy().reshape(seed.shape), expected, atol=1e-5)
        assert float(balance) == pytest.approx(expected_balance, 1e-5)
        for name, leaf in [*layer.named_parameters(), ("x", x)]:
            np.testing.assert_allclose(leaf.grad.numpy(), gradients[name], atol=5e-5, err_msg=name)
        layer.clear_gradients()


@pytest.mark.parametrize("level", [None, "O1", "O2"])
def test_an_optimiser_fits_a_function(rng, monkeypatch, level):
    # Paddle switches AMP off on a CPU, so the layer is told what it would be on a GPU.
    monkeypatch.setattr(paddle, "is_autocast_enabled", lambda: bool(level))
    monkeypatch.setattr(paddle, "get_autocast_dtype", lambda: "bfloat16")
    paddle.seed(0)
    layer, x = MoE(16, 32, 4, 2, latent_size=12), paddle.to_tensor(normal(rng, 32, 16))
    optimizer, losses = paddle.optimizer.AdamW(0.01, parameters=layer.parameters()), []
    if level == "O2":
        layer, optimizer = paddle.amp.decorate(layer, optimizer, level, "bfloat16")
    for _ in range(60):
        with paddle.amp.auto_cast(bool(level), level=level or "O1", dtype="bfloat16"):
            y, balance = layer(x, return_balance_loss=True)
        losses.append((y.astype("float32") - x.sin()).square().mean())
        (losses[-1] + 0.01 * balance).backward()
        optimizer.step()
        optimizer.clear_grad()
    assert y.dtype == (paddle.bfloat16 if level else paddle.float32)
    assert losses[-1] < 0.2 * losses[0]


def test_bigmac_equals_transformers_nemotron_block():
    stored = np.load(tiny_models.DATA / "layer_models.npz")
    layer = MoE(20, 13, 8, 3, latent_size=6, activation="relu2", scoring="sigmoid", scale=2.5)
    for name, parameter in layer.named_parameters():
        parameter.weight_loader(parameter, stored[name])
    x = paddle.to_tensor(stored["x"], stop_gradient=False)
    y = layer(x)
    y.square().sum().backward()
    np.testing.assert_allclose(y.numpy(), stored["y"], atol=1e-5 * np.abs(stored["y"]).max())
    for name, leaf in [*layer.named_parameters(), ("x", x)]:
        expected = stored[f"{name}.gradient"]
        np.testing.assert_allclose(leaf.grad.numpy(), expected, atol=1e-5 * np.abs(expected).max())


def test_an_exported_layer(rng, tmp_path):
    layer, x = MoE(8, 4, 3, 2, latent_size=2), paddle.to_tensor(normal(rng, 2, 5, 8))
    paddle.jit.save(layer, str(tmp_path / "moe"), [paddle.static.InputSpec([None, None, 8])])
    np.testing.assert_array_equal(
        paddle.jit.load(str(tmp_path / "moe"))(x).numpy(), layer(x).numpy()
    )


@pytest.mark.parametrize(
    ("sizes", "message"),
    [((8, 4, 3, 4), "top_k"), ((8, 0, 3, 2), "positive"), ((9, 4, 3, 2), "9 channels")],
)
def test_wrong_sizes(sizes, message):
    with pytest.raises(ValueError, match=message):
        MoE(*sizes)(paddle.ones([2, 8]))


def test_a_copy_keeps_its_type_and_its_loaders():
    layer = MoE(8, 4, 3, 2, dtype="bfloat16")
    twin = copy.deepcopy(layer)
    twin.down.weight_loader(twin.down, np.zeros((3, 8, 4), np.float32))
    assert twin.down.dtype == paddle.bfloat16
    assert layer(paddle.ones([8])).numpy().any() and not twin(paddle.ones([8])).numpy().any()


def test_a_layer_built_under_lazy_guard_equals_an_eager_one(rng):
    x = paddle.to_tensor(normal(rng, 5, 8))
    paddle.seed(0)
    eager = MoE(8, 4, 3, 2, latent_size=6, gated=True)
    paddle.seed(0)
    with paddle.LazyGuard():
        lazy = MoE(8, 4, 3, 2, latent_size=6, gated=True)
    for parameter in lazy.parameters():
        assert not parameter._is_initialized()
        parameter.initialize()
    assert eager(x).numpy().any()
    np.testing.assert_array_equal(lazy(x).numpy(), eager(x).numpy())
