import openai
import pytest

from paddle_moe import LLM
from tests.support import tiny_models
from tools.benchmarks.support.server_process import Server


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    config = {"max_position_embeddings": 200_000}
    granite = tiny_models.write("granite", tmp_path_factory.mktemp("served"), config=config)

    def start(*flags, model=None, **options):
        folder = model or granite
        return Server(
            "--model_name_or_path", folder, "--served_model_name", "a/tiny", *flags, **options
        )

    return start


@pytest.fixture(scope="module")
def server(start):
    limits = ["--max_body_bytes", 100_000, "--max_choices", 8]
    with start(*limits, "--kv_cache_tokens", 1024) as running:
        yield running


def client_of(server, key="none"):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def client(server):
    return client_of(server)


@pytest.fixture(scope="module")
def llm(model_folder):
    return LLM(model_folder("granite"))
