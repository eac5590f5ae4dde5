import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from paddle_moe import ops
from tests.support.processes import python
from tests.support.tensors import check, matrices, normal, run


def test_four_callers_while_the_pool_is_resized(rng, set_threads):
    inputs = [(normal(rng, 5 + i, 90), matrices(rng, 500, 90)) for i in range(4)]
    expected = [check("linear", *pair) for pair in inputs]

    def work(index):
        for repeat in range(150):
            if index == 0 and repeat % 10 == 0:
                set_threads(1 + repeat % 7)
            np.testing.assert_array_equal(run("linear", *inputs[index]), expected[index])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_idle_workers_sleep_and_wake(rng, set_threads):
    def states():
        return [
            Path(f"/proc/self/task/{task}/stat").read_text().split(")")[-1][1] for task in workers
        ]

    set_threads(3)
    others = set(os.listdir("/proc/self/task"))
    x, weight = normal(rng, 4, 64), matrices(rng, 640, 64)
    first = run("linear", x, weight)
    workers = set(os.listdir("/proc/self/task")) - others
    deadline = time.monotonic() + 30
    while states() != ["S", "S"] and time.monotonic() < deadline:
        time.sleep(0.01)
    assert states() == ["S", "S"]
    np.testing.assert_array_equal(run("linear", x, weight), first)


def test_a_forked_child_can_use_the_ops():
    python(
        """
        import os, paddle
        from paddle_moe import ops
        ops.set_num_threads(3)
        x = paddle.ones([640, 64])
        right = lambda: (ops.linear(x, x).numpy() == 64).all()
        assert right()
        if os.fork() == 0:
            os._exit(0 if right() else 1)
        assert os.wait()[1] == 0 and right()
        """,
        timeout=60,
    )


def test_exit_while_a_daemon_thread_is_inside_an_op():
    python(
        """
        import threading, time, paddle
        from paddle_moe import ops
        linear, x = ops.linear, paddle.ones([300, 300])
        def work():
            while True:
                linear(x, x)
        threading.Thread(target=work, daemon=True).start()
        time.sleep(0.2)
        """,
        timeout=60,
    )


def test_defaults_follow_the_affinity_mask_and_the_environment():
    code = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        from paddle_moe import ops
        print(ops.get_num_threads(), ops.get_isa())
        """
    unset = {"PADDLE_MOE_ISA": "", "PADDLE_MOE_NUM_THREADS": ""}
    assert python(code, env=unset).stdout.split() == ["1", ops.available_isas()[-1]]
    chosen = {"PADDLE_MOE_ISA": "portable", "PADDLE_MOE_NUM_THREADS": "5"}
    assert python(code, env=chosen).stdout.split() == ["5", "portable"]


def test_threads_can_register_ops_while_others_train():
    """An op is registered with Paddle on its first use with a gradient, so this needs a process."""
    python(
        """
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, paddle
        from paddle_moe import ops

        functions = [
            lambda x: ops.linear(x, x),
            lambda x: ops.linear(x, x, x[0]),
            lambda x: ops.rms_norm(x, x[0]),
            lambda x: ops.rms_norm(x, x[0], residual=x)[0],
            lambda x: ops.route(x, 2, renormalize=False)[0],
        ]

        def gradient(function):
            x = paddle.to_tensor(np.eye(4, dtype="f4") + 1, stop_gradient=False)
            function(x).sum().backward()
            return x.grad.numpy()

        with ThreadPoolExecutor(8) as pool:
            actual = list(pool.map(gradient, functions * 8))
        np.testing.assert_array_equal(actual, [gradient(each) for each in functions] * 8)
        """
    )
