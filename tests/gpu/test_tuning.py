"""A card's first use: the trials in a child process, their cache, and what `doctor` reports."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from paddle_moe.ops.device import Device
from paddle_moe.ops.native import library
from paddle_moe.ops.tuning import choice
from paddle_moe.ops.tuning.choice import Verdict
from paddle_moe.ops.tuning.trials import TRIALS
from tests.support.processes import python

pytestmark = pytest.mark.device

# It multiplies through `blas` if that is chosen, and prints whether it was.
FIRST_OP = """
    import ctypes, os, sys
    del os.environ["PADDLE_MOE_GPU_VARIANTS"]
    import paddle
    from paddle_moe import ops
    from paddle_moe.ops.tuning import choice
    from tests.emulator import build, device

    def pretend(card, verdicts):
        print("tried", card)
        verdicts.update(blas=choice.Verdict(float(sys.argv[1])))
        return True

    choice._run_child = pretend
    x = paddle.ones([64, 8], "float16")
    assert (ops.linear(x, x).numpy() == 8).all()
    print("calls", ctypes.CDLL(build.library(device.TARGET)).emulated_library_calls())
"""


def first_op(cache, speedup):
    return python(FIRST_OP, str(speedup), env={"XDG_CACHE_HOME": str(cache)}).stdout.split()


def try_only(*names):
    verdicts = {name: Verdict(1) for name in TRIALS if name not in names}
    while not choice._run_child(0, verdicts):
        pass
    return [verdicts[name] for name in names]


def test_every_variant_has_a_trial():
    assert set(library.list_variants(Device.named(None).handle).split(",")) <= set(TRIALS)


def test_the_first_op_has_the_variants_tried_and_later_processes_do_not(tmp_path):
    assert first_op(tmp_path, 1.5) == ["tried", "0", "calls", "1"]
    assert first_op(tmp_path, 0.5) == ["calls", "1"]
    [cached] = tmp_path.glob("paddle_moe/*.json")
    cached.write_text(cached.read_text()[:-3])
    assert first_op(tmp_path, 0.5) == ["tried", "0", "calls", "0"]
    assert json.loads(cached.read_text()) == {"blas": [0.5, ""]}


def test_registering_the_ops_chooses_the_variants_even_in_static_mode():
    code = """
        import paddle
        paddle.enable_static()
        from paddle_moe import ops
        from paddle_moe.ops.tuning import choice
        ops.register()
        assert list(choice.verdicts_by_card) == [0]
        """
    python(code)


def test_a_cache_that_cannot_be_written_costs_only_the_caching(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(choice, "_try_variants", lambda card: {"blas": Verdict(2)})
    assert choice._cached_verdicts(0, "a card")["blas"].is_chosen


@pytest.mark.parametrize(
    ("behaviour", "failure"),
    [
        ("crashes", "crashed with status -6"),
        ("is wrong", "differs from the plain kernel in linear"),
    ],
)
def test_a_bad_library_loses_only_its_own_trial(monkeypatch, behaviour, failure):
    monkeypatch.setenv("EMULATED_BLAS", behaviour)
    blas, split_depth = try_only("blas", "split_depth")
    assert not blas.is_chosen and blas.failure.startswith(failure)
    assert split_depth.speedup > 0 and not split_depth.failure


def test_trials_that_cannot_start_give_a_warning_and_are_not_cached(tmp_path, monkeypatch):
    handle = Device.named(None).handle
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(choice.SETTING)
    monkeypatch.setattr(choice, "verdicts_by_card", {})
    monkeypatch.setattr(choice, "_CHILD", "raise MemoryError('the card is full')")
    try:
        with pytest.warns(RuntimeWarning, match="could not be tried .*the card is full"):
            choice.choose_variants(handle, 0)
    finally:
        library.choose_variants(handle, "all")
    assert not list(tmp_path.glob("paddle_moe/*.json"))


# Stands in for the trials: "slow" is tried before the time runs out in "quick", which follows it.
SLOW_CHILD = """import json, os, sys, time
_, _, skipped, descriptor = json.loads(sys.argv[1])
def report(**fields):
    os.write(descriptor, json.dumps(fields).encode() + b"\\n")
if "slow" not in skipped:
    report(variant="slow", verdict=[2, ""]), report(running="quick"), time.sleep(99)
if "quick" not in skipped:
    report(variant="quick", verdict=[3, ""])
if "hangs" not in skipped:
    report(running="hangs"), time.sleep(99)
report(finished=True)
"""


def test_a_time_out_is_blamed_only_on_a_variant_that_had_all_the_time(monkeypatch):
    monkeypatch.setattr(choice, "_CHILD", SLOW_CHILD)
    monkeypatch.setattr(choice, "_CHILD_SECONDS", 2)
    hung = Verdict(None, "did not finish in 2 s")
    assert choice._try_variants(0) == {"slow": Verdict(2), "quick": Verdict(3), "hangs": hung}


def test_ranks_that_waited_do_not_repeat_trials_that_could_not_start(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    attempts = []

    def fail(card):
        attempts.append(card)
        time.sleep(1)
        raise choice._NotTried("the card is full")

    monkeypatch.setattr(choice, "_try_variants", fail)
    with ThreadPoolExecutor() as pool:
        ranks = [pool.submit(choice._cached_verdicts, card, "a card") for card in range(3)]
    assert [str(rank.exception()) for rank in ranks] == ["the card is full"] * 3
    assert len(attempts) == 1


@pytest.mark.slow
def test_doctor_tries_every_variant_again_and_reports_speed(tmp_path):
    code = """
        import os, sys
        del os.environ["PADDLE_MOE_GPU_VARIANTS"]
        from paddle_moe.cli import doctor, main
        doctor.all_cases = list
        sys.exit(main(["doctor"]))
        """
    stale = tmp_path / "paddle_moe/variants-0.json"
    stale.parent.mkdir()
    stale.touch()
    report = python(code, env={"XDG_CACHE_HOME": str(tmp_path)}, timeout=900).stdout
    timed = re.findall(r"(?:Using|Not using) +(\w+): [\d.]+× the plain", report)
    assert timed == library.list_variants(Device.named(None).handle).split(",")
    assert len(re.findall(r"\| \d+% of (bandwidth|arithmetic) \|", report)) == 13
    assert not stale.exists()
