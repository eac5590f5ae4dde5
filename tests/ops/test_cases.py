import pytest

from paddle_moe.ops.device import Device
from paddle_moe.ops.paddle_target import PaddleTarget
from paddle_moe.ops.reference.cases import all_cases


@pytest.mark.parametrize("case", list(all_cases()), ids=str)
def test_case(backend, case):
    case.run(PaddleTarget(Device.named(None)))
