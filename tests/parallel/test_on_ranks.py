"""Runs real ranks on each transport, and compares them with NumPy, transformers and one rank."""

import math

import numpy as np
import pytest

from paddle_moe import LLM, SamplingParams
from paddle_moe.engine import distributed
from paddle_moe.layers import ClipGradByGlobalNorm, MoE
from paddle_moe.ops import reference
from paddle_moe.ops.native import paddle
from paddle_moe.parallel import Layout
from tests.emulator import build as emulator
from tests.parallel import on_ranks
from tests.support import fp8_models, tiny_models
from tests.support.tensors import matrices, normal
from tests.support.tiny_models import PROMPT, STORED_POSITIONS
from tests.training import formulas
from tests.training.test_bigmac import IDS, VERSION_1
from tests.training.test_layer import naive_gradients
from tools.benchmarks.parallel import copies_per_token

WORLDS = [("shared", size) for size in (2, 3, 4, 8)] + [("mpi", 3), ("paddle", 2), ("paddle", 4)]
pytestmark = pytest.mark.parametrize(
    "spawned", WORLDS, indirect=True, ids=lambda t: f"{t[0]}{t[1]}"
)

FAMILIES = list(
    {config["model_type"]: name for name, config in tiny_models.CONFIGS.items()}.values()
)
# Together these cover biases everywhere, both QK norms, MLA, and both kinds of shared expert.
AWKWARD = ["llama_biased", "qwen3", "olmoe", "qwen2_moe", "deepseek_v3", "granite"]
PROMPTS = [PROMPT[:70], PROMPT[:1], PROMPT[5:9], PROMPT[:66], PROMPT[30:50]]
PARAMS = [
    SamplingParams(max_tokens=2 + 2 * n, ignore_eos=True, logprobs=True, temperature=n % 2, seed=n)
    for n in range(len(PROMPTS))
]


def layouts(size, heads=math.inf):
    divisors = [n for n in range(1, size + 1) if size % n == 0]
    return [Layout(tp, size // tp, ep) for tp in divisors if tp <= heads for ep in divisors]


def load(folder, layout=Layout(), **options):  # noqa: B008
    degrees = {f"{name}_parallel_degree": degree for name, degree in vars(layout).items()}
    return LLM(folder, kv_cache_tokens=2048, **{"dtype": "float32"} | degrees | options)


def assert_close(actual, expected, tolerance=1e-3):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_like_one_rank(folder, some_layouts):
    assert some_layouts
    alone = load(folder)
    logits, answers = alone.logits(PROMPT), alone.generate(PROMPTS, PARAMS)
    for layout in some_layouts:
        with load(folder, layout, max_step_tokens=60) as llm:
            assert_close(llm.logits(PROMPT), logits)
            for actual, expected in zip(llm.generate(PROMPTS, PARAMS), answers, strict=True):
                assert actual.token_ids == expected.token_ids, layout
                np.testing.assert_allclose(actual.logprobs, expected.logprobs, atol=1e-3)


def model_layouts(executor, name):
    config = tiny_models.CONFIGS[name]
    has_experts = "num_experts_per_tok" in config or "top_k_experts" in config
    found = layouts(executor.size, config["num_attention_heads"])
    return [layout for layout in found if has_experts or layout.expert == 1]


def test_the_transport_is_the_one_asked_for(executor):
    expected = {"shared": "shared memory", "mpi": "MPI", "paddle": "gloo"}[executor.transport]
    assert executor.call(on_ranks.transport_name) == [expected] * executor.size


@pytest.mark.parametrize(("rows", "width"), [(1, 24), (3, 5), (7, 20011)])
def test_each_collective(executor, rng, rows, width):
    """The widest rows take several rounds through shared memory."""
    size = executor.size
    x, ids = normal(rng, size, size * rows, width), rng.integers(99, size=(size, rows, 2))
    counts = rng.multinomial(size * rows, rng.dirichlet([0.3] * size), size)
    results = executor.call(on_ranks.collectives, x, ids, counts)
    parts = [np.split(own, np.cumsum(sent)) for own, sent in zip(x, counts, strict=True)]
    for rank, (total, scattered, gathered, columns, received, shared) in enumerate(results):
        np.testing.assert_allclose(total, x.sum(0, float), atol=1e-5)
        np.testing.assert_array_equal(total, results[0][0])
        np.testing.assert_allclose(scattered, np.split(total, size)[rank], atol=1e-5)
        for actual, given in zip(gathered, (x[:, :rows], ids), strict=True):
            np.testing.assert_array_equal(actual, np.concatenate(given), strict=True)
        np.testing.assert_array_equal(columns, x[0, :rows].astype(np.float16), strict=True)
        np.testing.assert_array_equal(received, np.concatenate([each[rank] for each in parts]))
        assert shared == counts.tolist()


@pytest.mark.parametrize("emulated", [False, True])
def test_a_gated_norm_over_all_ranks(executor, rng, emulated):
    if (executor.transport, executor.size) != ("paddle", 2):
        pytest.skip("one transport is enough")
    path = str(emulator.library(emulator.QUICK_TARGETS[0])) if emulated else ""
    executor.call(on_ranks.use_backend, path, "/no/libnccl.so")
    try:
        for width in (26, 1400):
            arrays = normal(rng, 3, width), normal(rng, 3, width), normal(rng, width)
            actual = np.concatenate(executor.call(on_ranks.sharded_gated_norm, *arrays), 1)
            assert_close(actual, reference.gated_norm(*arrays, gate_first=True), 1e-5)
    finally:
        executor.call(on_ranks.use_backend, "")


def test_bad_arguments_to_a_collective_are_refused(executor):
    expected = [
        "as many rows for each",
        "must end in this rank's",
        "a count for each",
        "rows must have shape",
        "cannot be recorded",
        "there is no communicator",
    ]
    for errors in executor.call(on_ranks.collective_errors):
        for error, words in zip(errors, expected, strict=True):
            assert words in error


def test_shared_memory_notices_ranks_whose_sizes_differ(executor):
    if executor.transport != "shared":
        pytest.skip("MPI and gloo do not check")
    assert all("another size" in error for error in executor.call(on_ranks.sum_of_unequal_sizes))


@pytest.mark.parametrize("vocabulary", [101, 3])
def test_embedding_and_head(executor, rng, vocabulary):
    table, x = np.abs(matrices(rng, vocabulary, 24)), -np.abs(normal(rng, 5, 24))
    ids = rng.permutation(vocabulary).reshape(1, -1)  # includes the ids at each shard's edges
    results = executor.call(on_ranks.embed_and_score, table, ids, x)
    np.testing.assert_array_equal(np.concatenate([held for _, held, _, _ in results]), table)
    for read, held, rows, logits in results:
        assert read == held.size <= -(-vocabulary // executor.size) * 24
        np.testing.assert_array_equal(rows, table[ids], strict=True)
        assert logits.max() < 0
        np.testing.assert_allclose(logits, x.astype(float) @ table.T, rtol=1e-5)


def test_every_rank_refuses_an_id_outside_the_vocabulary(executor):
    assert all("ids" in error for error in executor.call(on_ranks.embedding_error, 101, 101))


@pytest.mark.parametrize(("width", "dtype"), [(37, "float32"), (2, "float32"), (48, "bfloat16")])
def test_linear_layers(executor, rng, width, dtype):
    x, up, down = normal(rng, 2, 3, 20), matrices(rng, width, 20), matrices(rng, 20, width)
    up_bias, down_bias = normal(rng, width), normal(rng, 20)
    hidden = x.astype(float) @ up.T + up_bias
    tolerance = 1e-5 if dtype == "float32" else 2e-2
    for gathered, *outputs in executor.call(
        on_ranks.linears, x, up, up_bias, down, down_bias, dtype
    ):
        assert_close(gathered, hidden, tolerance)
        for output in outputs:
            assert_close(output, hidden @ down.T + down_bias, tolerance)


def routed_tokens(rng, tokens, experts, top_k, hidden):
    weights, ids = reference.route(normal(rng, tokens, experts), top_k)
    return normal(rng, tokens, hidden), weights.astype(np.float32), ids.astype(np.int32)


@pytest.mark.parametrize("experts", [7, 2])
def test_exchange_with_ranks_that_have_no_tokens(executor, rng, experts):
    gate_up, down = matrices(rng, experts, 2 * 11, 16), matrices(rng, experts, 16, 11)
    for layout in layouts(executor.size):
        counts = [[5, 0, 1, 0] * 2, [0] * 8, [9, 17, 3, 4] * 2]
        steps = [
            [routed_tokens(rng, n, experts, 2, 16) for n in step[: layout.data]] for step in counts
        ]
        for rank, results in enumerate(
            executor.call(on_ranks.dispatch_and_combine, layout, steps, gate_up, down)
        ):
            for step, (actual, sent) in zip(steps, results, strict=True):
                expected = reference.fused_moe(*step[rank // layout.tensor], gate_up, down)
                np.testing.assert_allclose(actual, expected, atol=2e-5, err_msg=str(layout))
                # Replicas exchange their row counts even when they have no tokens.
                assert (sent > 0) == (layout.data > 1)


def test_a_token_is_dispatched_to_a_rank_once(executor, rng):
    experts, top_k, hidden, size = 24, 6, 16, executor.size
    gate_up, down = matrices(rng, experts, 8, hidden), matrices(rng, experts, hidden, 4)
    step = [routed_tokens(rng, 200, experts, top_k, hidden) for _ in range(size)]
    results = executor.call(
        on_ranks.dispatch_and_combine, Layout(1, size, size), [step], gate_up, down
    )
    copies = sum(
        len(set(token // (experts // size)) - {rank})
        for rank in range(size)
        for token in step[rank][2]
    )
    counts = size * (size - 1) * (size + 1) * 4
    assert sum(sent for [(_, sent)] in results) == copies * 4 * (2 * hidden + 2 * top_k) + counts


@pytest.mark.parametrize("name", AWKWARD)
def test_layouts_equal_one_rank(executor, model_folder, name):
    found = model_layouts(executor, name)
    if executor.size == 8 or executor.transport == "paddle":  # too slow to run every layout
        found = found[AWKWARD.index(name) % 3 :: 3] or found[-1:]
    assert_like_one_rank(model_folder(name), found)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_in_every_layout(executor, model_folder, name):
    found = model_layouts(executor, name)
    if executor.size == 8 or executor.transport == "paddle":
        found = found[FAMILIES.index(name) % 3 :: 3] or found[-1:]
    assert_like_one_rank(model_folder(name), found)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_equals_transformers(executor, model_folder, name):
    found = model_layouts(executor, name)
    with load(model_folder(name), found[-1 - FAMILIES.index(name) % 2]) as llm:
        expected = tiny_models.expectations()[f"{name}.logits"]
        assert_close(llm.logits(PROMPT)[STORED_POSITIONS], expected)


def test_two_experts_and_widths_below_the_rank_count(executor, tmp_path, monkeypatch):
    narrow = {
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 2,
        "intermediate_size": 1,
        "shared_expert_intermediate_size": 2,
    }
    monkeypatch.setitem(tiny_models.CONFIGS, "qwen2_moe", tiny_models.CONFIGS["qwen2_moe"] | narrow)
    found = model_layouts(executor, "qwen2_moe")
    assert_like_one_rank(tiny_models.write("qwen2_moe", tmp_path), {found[0], *found[-2:]})


@pytest.mark.parametrize(
    "options",
    [{"quant_type": "a8w8"}, {"quant_type": "weight_only_int4"}, {"dtype": "float16"}],
    ids=str,
)
def test_a_lossy_format_loses_no_more_than_on_one_rank(executor, model_folder, options):
    folder = model_folder("ernie4_5_moe")
    exact = load(folder).logits(PROMPT)

    def error(llm):  # a median, as a token whose routing flips is far off
        return np.median(np.abs(llm.logits(PROMPT) - exact))

    limit = 1.3 * error(load(folder, **options))
    for layout in model_layouts(executor, "ernie4_5_moe")[::2]:
        with load(folder, layout, **options) as llm:
            assert 0 < error(llm) < limit


def test_the_padding_of_a_step_reaches_no_expert(executor, model_folder):
    def expert_tokens(layout):
        with load(model_folder("mixtral"), layout, count_expert_tokens=True) as llm:
            llm.generate(PROMPTS[1:3], PARAMS[1:3])
            return llm.client.status().expert_tokens

    counted = expert_tokens(Layout(1, executor.size, executor.size))
    np.testing.assert_equal(counted, expert_tokens(Layout()))


def test_generate_decodes_in_bursts_and_a_stream_step_by_step(executor, model_folder, monkeypatch):
    folder, calls, call = model_folder("mixtral"), [], executor.call
    monkeypatch.setattr(distributed, "_BURST_SECONDS", 1e9)
    params = SamplingParams(33, ignore_eos=True)
    [whole] = load(folder).generate(PROMPTS[2], params)
    stopping = SamplingParams(33, ignore_eos=True, stop=[whole.text[8:11]])
    [stopped] = load(folder).generate(PROMPTS[2], stopping)
    assert 1 < len(stopped.token_ids) < 17  # within the first burst
    with load(folder, model_layouts(executor, "mixtral")[0]) as llm:
        assert llm.generate(PROMPTS[2], stopping) == [stopped]
        monkeypatch.setattr(executor, "call", lambda *given: calls.append(1) or call(*given))
        assert llm.generate(PROMPTS[2], params) == [whole]
        assert len(calls) == 3
        list(llm.stream_tokens([PROMPTS[2]], params))
        assert len(calls) == 3 + 33
        monkeypatch.setattr(distributed, "_BURST_SECONDS", 0)  # as if the steps were very slow
        assert llm.generate(PROMPTS[2], params) == [whole]
        assert len(calls) == 3 + 33 + 18


def test_ranks_draw_the_same_tokens_without_a_seed(executor, model_folder):
    params = SamplingParams(max_tokens=20, temperature=5, ignore_eos=True, logprobs=True)
    with load(model_folder("mixtral"), model_layouts(executor, "mixtral")[-1]) as llm:
        first, second = llm.generate([PROMPT[:4]] * 2, params)
    assert first.token_ids != second.token_ids
    logits = load(model_folder("mixtral")).logits(PROMPT[:4] + first.token_ids)[3:-1].astype(float)
    expected = logits[np.arange(20), first.token_ids] - np.log(np.exp(logits).sum(1))
    np.testing.assert_allclose(first.logprobs, expected, atol=1e-3)


@pytest.mark.parametrize("name", ["granite_aligned", "olmoe"])
def test_on_an_emulated_gpu_in_16_bits(executor, model_folder, name):
    folder, params = (
        model_folder(name),
        SamplingParams(max_tokens=4, ignore_eos=True, logprobs=True),
    )
    if (executor.transport, executor.size) not in (("shared", 4), ("paddle", 2)):
        pytest.skip("emulation is slow")
    expected = load(folder).generate(PROMPTS[1:3], params)
    path = str(emulator.library(emulator.QUICK_TARGETS[0]))
    # The pair of ranks gets no NCCL, so its tensors go through the host.
    executor.call(on_ranks.use_backend, path, path if executor.size == 4 else "/no/libnccl.so")
    try:
        for layout in {
            Layout(2, executor.size // 2, executor.size),
            Layout(executor.size // 2, 2, 2),
        }:
            with load(folder, layout, dtype="float16") as llm:
                for actual, wanted in zip(
                    llm.generate(PROMPTS[1:3], params), expected, strict=True
                ):
                    assert actual.token_ids == wanted.token_ids
                    np.testing.assert_allclose(actual.logprobs, wanted.logprobs, atol=0.03)
    finally:
        executor.call(on_ranks.use_backend, "")


@pytest.mark.paddlenlp
def test_paddlenlps_transposed_and_fused_checkpoint(executor, tmp_path):
    from tests.paddlenlp_plugin import stock_models

    fused = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
    model = stock_models.build("Qwen2Moe", **fused)
    model.save_pretrained(str(tmp_path), safe_serialization=executor.size % 2 == 0)
    ids = [1, 7, 52, 9, 9, 30]
    expected = load(tmp_path).logits(ids)
    for layout in layouts(executor.size, model.config.num_attention_heads)[-2:]:
        with load(tmp_path, layout) as llm:
            assert_close(llm.logits(ids), expected)


def test_shards_that_cut_the_blocks_of_an_fp8_checkpoint(executor, tmp_path, monkeypatch):
    fp8, exact = fp8_models.write("deepseek_v3", tmp_path, [128, 128], monkeypatch)
    expected, layout = load(exact).logits(PROMPT), model_layouts(executor, "deepseek_v3")[0]
    with load(fp8, layout) as llm:
        assert_close(llm.logits(PROMPT), expected)
    quantized = []
    for folder in (fp8, exact):
        with load(folder, layout, quant_type="weight_only_int4") as llm:
            quantized.append(llm.logits(PROMPT))
    np.testing.assert_array_equal(*quantized)


def training_case(rng, options, counts):
    whole = MoE(**options)
    batches, seeds = ([normal(rng, n, options["hidden_size"]) for n in counts] for _ in range(2))
    y, balance, gradients = naive_gradients(whole, batches, seeds)
    inputs = gradients.pop("x") * len(counts)
    values = {name: parameter.numpy() for name, parameter in whole.named_parameters()}
    arguments = options, {"values": values, "gradients": gradients}, batches, seeds
    return arguments, balance, *(np.split(rows, np.cumsum(counts)) for rows in (y, inputs))


@pytest.mark.parametrize(
    "options",
    [{"expert_size": 11, "num_experts": 7}, {"expert_size": 2, "num_experts": 2, "latent_size": 5}],
    ids=["gated", "bigmac"],
)
def test_gradients_equal_one_ranks(executor, rng, options):
    assert_gradients_equal_one_ranks(executor, rng, options)


def assert_gradients_equal_one_ranks(executor, rng, options):
    for layout in layouts(executor.size)[:: 3 if executor.size == 8 else 1]:
        counts = [6, 0, 1, 9, 0, 2, 3, 4][: layout.data]
        arguments, balance, outputs, inputs = training_case(
            rng, options | {"hidden_size": 7, "top_k": 2}, counts
        )
        results = executor.call(on_ranks.train_step, layout, *arguments)
        assert np.mean([result[1] for result in results]) == pytest.approx(balance, 1e-5)
        for rank, (y, _, dx, gradients, _) in enumerate(results):
            replica = rank // layout.tensor
            for actual, expected in [(y, outputs[replica]), (dx, inputs[replica]), *gradients]:
                np.testing.assert_allclose(actual, expected, atol=1e-4, err_msg=str(layout))


def test_a_training_step_sends_what_the_formula_says(executor, rng):
    size, hidden, latent, tokens = executor.size, 64, 48, 1500 // executor.size
    options = {
        "hidden_size": hidden,
        "expert_size": 1,
        "num_experts": 24,
        "top_k": 4,
        "latent_size": latent,
    }
    arguments, *_ = training_case(rng, options, [tokens] * size)
    arguments[1]["values"]["router"] = np.eye(24, hidden, dtype=np.float32)  # uniform routing
    sent = np.mean(
        [r[-1] for r in executor.call(on_ranks.train_step, Layout(1, size, size), *arguments)]
    )
    copies = copies_per_token(size, 24, 4)
    # Routing weights, expert ids and the weights' gradients add 3 * top_k values to four transfers.
    rows = formulas.step_traffic(tokens, latent + 3 * 4 / 4, copies, size, 4)
    shared = 2 * (size - 1) / size * 4 * hidden * (24 + 2 * latent)
    assert sent == pytest.approx(rows + shared, 0.02)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_new_layer_is_the_same_in_every_layout(executor, rng, lazy):
    x = normal(rng, 5, 8)
    paddle.seed(0)
    expected = MoE(8, 70, 5, 2, latent_size=4, gated=True)(paddle.to_tensor(x)).numpy()
    for layout in layouts(executor.size)[::2]:
        for actual in executor.call(on_ranks.initial_output, layout, x, lazy):
            assert_close(actual, expected, 1e-5)


def test_gradients_through_the_linear_layers(executor, rng):
    x, up, down = normal(rng, 4, 6), matrices(rng, 3, 6), matrices(rng, 5, 3)
    inputs, shards = zip(*executor.call(on_ranks.linear_gradients, x, up, down), strict=True)
    assert_close(np.array(inputs), np.tile(down.sum(0) @ up, (executor.size, 4, 1)), 1e-5)
    assert_close(np.concatenate(shards), np.outer(down.sum(0), x.sum(0)), 1e-5)


def test_the_bigmac_family(executor):
    expected = load(VERSION_1).logits(IDS)
    for layout in layouts(executor.size, heads=2)[-2:]:
        with load(VERSION_1, layout) as llm:
            assert_close(llm.logits(IDS), expected)


def test_a_second_backward_pass_and_a_changed_weight_raise(executor):
    for twice, changed in executor.call(
        on_ranks.backward_errors, Layout(1, executor.size, executor.size)
    ):
        assert "only one backward pass" in twice and "were changed" in changed


@pytest.mark.parametrize("latent_size", [None, 3])
def test_clipping_gives_one_ranks_result_and_paddles_clip_raises(executor, rng, latent_size):
    options = {"hidden_size": 7, "expert_size": 5, "num_experts": 5, "top_k": 2}
    options["latent_size"] = latent_size
    ours, paddles = ClipGradByGlobalNorm(0.2), paddle.nn.ClipGradByGlobalNorm(0.2)
    for layout in layouts(executor.size)[:: 3 if executor.size == 8 else 1]:
        case = options, [normal(rng, 6, 7) for _ in range(layout.data)]
        expected = on_ranks.clipped_training(Layout(), *case, paddles)
        unclipped = on_ranks.clipped_training(Layout(), *case, None)
        assert np.isfinite(expected).all() and not np.allclose(unclipped, expected, atol=1e-2)
        for actual in executor.call(on_ranks.clipped_training, layout, *case, ours):
            np.testing.assert_allclose(actual, expected, atol=1e-4, err_msg=str(layout))
        for error in executor.call(on_ranks.clipped_training, layout, *case, paddles):
            assert "differs from its copy on rank" in error
