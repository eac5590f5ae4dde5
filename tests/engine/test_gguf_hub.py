"""One GGUF file of a repository. The hub's client reads its settings at import, so the lookups
have a process of their own."""

import pytest

from tests.support import hubs
from tests.support.gguf_files import convert, write
from tests.support.processes import python

LOOK_UP = """
    import sys
    from paddle_moe.checkpoint.locate import locate
    from paddle_moe.checkpoint.tensors import open_tensors

    sys.modules["paddlenlp"] = None
    for name in sys.argv[1:]:
        try:
            with open_tensors(locate(name)) as tensors:
                print(len(tensors), "tensors")
        except ValueError as error:
            print(*str(error).split())
"""
TOO_LARGE = """
    from paddle_moe import LLM, host

    host.available_memory = lambda: 1000
    try:
        LLM("acme/a/small.gguf", device="cpu")
    except MemoryError as error:
        print(error)
"""


@pytest.fixture
def hub(tmp_path):
    metadata, tensors = convert("llama")
    for name in ("a", "b"):
        write(tmp_path / name / "small.gguf", metadata, tensors)
    write(tmp_path / "a/large/a.gguf", metadata, tensors, tensors_per_part=11)
    write(tmp_path / "a/other.gguf", metadata | {"general.architecture": "rwkv7"}, tensors)
    (tmp_path / "b/config.json").write_text('{"model_type": "llama"}')
    repositories = {f"acme/{name}": tmp_path / name for name in ("a", "b")}
    with hubs.serve(tmp_path, hugging_face=repositories) as served:
        yield served


def look_up(environment, *names):
    return python(LOOK_UP, *names, env=environment).stdout.splitlines()


def downloaded(tmp_path):
    return sorted(path.name for path in (tmp_path / "hugging_face").rglob("*.gguf"))


def test_all_parts_are_downloaded_once_and_nothing_else(tmp_path, hub):
    environment, fetched = hub
    assert look_up(environment, "acme/a/large/a-00002-of-00002.gguf") == ["21 tensors"]
    assert downloaded(tmp_path) == ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf"]
    fetched.clear()
    assert look_up(environment, "acme/a/large/a-00001-of-00002.gguf") == ["21 tensors"]
    assert not fetched


def test_refusals_come_before_the_download(tmp_path, hub):
    names = "acme/a", "acme/b", "acme/a/absent.gguf", "acme/c/a.gguf", "acme/a/other.gguf"
    repository, with_config, no_file, no_repository, other = look_up(hub[0], *names)
    assert repository.endswith(
        "name one: acme/a/large/a-00001-of-00002.gguf acme/a/other.gguf acme/a/small.gguf"
    )
    assert with_config.endswith("name one: acme/b/small.gguf")
    assert "has no absent.gguf; its GGUF files are: large/a-00001-of-00002.gguf, other" in no_file
    assert "not there, or private" in no_repository
    assert "general.architecture 'rwkv7' is not supported" in other
    assert "the model" in python(TOO_LARGE, env=hub[0]).stdout
    assert not downloaded(tmp_path)
