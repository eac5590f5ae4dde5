import pytest

from paddle_moe.engine import llm
from paddle_moe.parallel.started import StartedRanks


class SharedRanks(StartedRanks):
    """They outlast each `LLM`, so that many cases share one start."""

    def release(self, tidy):
        self.call(tidy)


@pytest.fixture(scope="module")
def started(request):
    """The parameter is (transport, size)."""
    transport, size = request.param
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PADDLE_MOE_TRANSPORT", transport)
        team = SharedRanks(size, on_gpu=False)
    team.size, team.transport = size, transport
    yield team
    team.close()


@pytest.fixture
def team(started, monkeypatch):
    monkeypatch.setattr(llm, "gather_team", lambda size, device: started)
    return started
