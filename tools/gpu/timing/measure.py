"""Times one comparison, and checks that its results agree."""

import time
import warnings
from typing import NamedTuple

import torch

from tools.gpu.timing.workload import MAX_CALLS, Comparison, Work, normal
from tools.gpu.torch_target import TorchTarget


class Measurement(NamedTuple):
    ours: dict[str, float]
    """The seconds of a call, for each choice of variants."""
    baselines: dict[str, float]
    unavailable: dict[str, str]
    """Why each other baseline did not run."""
    mismatches: list[str]


def _seconds(work: Work, device: str, calls: int, graph: bool = True) -> float:
    """Returns a call's best time. With `graph` the calls run as one CUDA graph, without Python."""
    if device != "cuda":
        began = time.perf_counter()
        work(0)
        return time.perf_counter() - began

    def all_calls() -> None:
        for call in range(calls):
            work(call)

    run, times = all_calls, []
    run()
    if graph:
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            all_calls()
        run = captured.replay
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()  # not waited for, so that it hides the first timed launch
    for _ in range(3):
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return min(times) / calls


def copy_bandwidth(device: str) -> float:
    source, copy = normal(device, 2, 1 << (29 if device == "cuda" else 16))
    return 2 * source.nbytes / _seconds(lambda _: copy.copy_(source), device, 4, graph=False)


def _can_be_captured(work: Work) -> bool:
    """Checks that the work never synchronises, as a failed capture can break the device."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        work(0)
    except RuntimeError:
        return False
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return True


def _agree(actual: torch.Tensor, expected: torch.Tensor, elementwise: bool) -> bool:
    """Both sides round intermediates to 16 bits, so this catches only gross errors."""
    if not expected.is_floating_point():
        return torch.equal(actual.long(), expected)
    actual, expected = actual.float(), expected.float()
    # Attention over many keys gives values so small that any would pass the absolute tolerance.
    rows_agree = ((actual - expected).norm(dim=-1) <= 0.1 * expected.norm(dim=-1)).all()
    return bool(rows_agree) and (
        not elementwise or torch.allclose(actual, expected, atol=0.08, rtol=0.05)
    )


def measure(target: TorchTarget, comparison: Comparison, choices: list[str]) -> Measurement:
    device, results, found = target.device, {}, Measurement({}, {}, {}, [])
    is_long = comparison.bytes_read > 2e9 or comparison.operations > 2e11
    calls = 2 if is_long else MAX_CALLS
    for choice in choices:
        target.ops.choose_variants(choice)
        results[choice] = comparison.ours(0)
        found.ours[choice] = _seconds(comparison.ours, device, calls)
        target.ops.synchronize()
    for name, baseline in {**comparison.baselines, **comparison.other_baselines}.items():
        try:
            with warnings.catch_warnings():  # PyTorch also warns about a back end that it refuses
                warnings.simplefilter("ignore")
                expected = baseline(0)
            graph = device == "cuda" and _can_be_captured(baseline)
            found.baselines[name] = _seconds(baseline, device, calls, graph)
        except (ImportError, AttributeError, TypeError, RuntimeError) as error:
            found.unavailable[name] = str(error).partition("\n")[0]
            continue
        found.mismatches.extend(
            f"differs from {name}, with variants {choice}"
            for choice, result in results.items()
            if name in comparison.baselines and not _agree(result, expected, comparison.elementwise)
        )
    return found
