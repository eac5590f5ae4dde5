"""Runs the docs' examples. A block fenced as `py` instead of `python` is a fragment."""

import re
import shlex
import shutil

import pytest

from tests.support import tiny_models
from tests.support.processes import COMMAND, ROOT, execute, python
from tests.support.real_models import MODELS, PASSAGE

PAGES = [ROOT / "README.md", ROOT / "models/README.md", *sorted(ROOT.glob("docs/*.md"))]
FOR_CPU = [page for page in PAGES if page.stem not in ("gpu", "dcu")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def examples():
    for page in FOR_CPU:
        if code := "\n".join(blocks(page, "python")):
            downloads = any(name in code for name in MODELS.values())
            marks = [pytest.mark.slow] * downloads + [pytest.mark.paddlenlp] * ("paddlenlp" in code)
            yield pytest.param(code, id=page.stem, marks=marks)


def commands():
    for page in FOR_CPU:
        for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
            words = shlex.split(line, comments=True)
            if words[:1] == ["paddle-moe"] and words[1] not in ("run", "serve"):
                yield pytest.param(words[1:], id=f"{page.stem} {words[1]}")


@pytest.mark.parametrize("code", list(examples()))
def test_python_examples(code, tmp_path):
    if "path/to/mixtral" in code:
        from tests.paddlenlp_plugin import stock_models

        stock_models.build("Mixtral").save_pretrained(str(tmp_path / "path/to/mixtral"))
    python(code, cwd=tmp_path)


@pytest.mark.parametrize("words", list(commands()))
def test_commands_on_a_tiny_model(words, tmp_path):
    folder = tiny_models.write(
        "llama", tmp_path / "model", config={"max_position_embeddings": 4096}
    )
    if "--model_name_or_path" in words:
        words[words.index("--model_name_or_path") + 1] = folder
    for name in ("data.json", "FILE", "README.md"):
        (tmp_path / name).write_text('{"src": "Hello there"}\n')
    shutil.copy(PASSAGE, tmp_path / "TEXT")
    execute([*COMMAND, *words], cwd=tmp_path, input="Hello\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^#)]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
        anchors = [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]
        assert not anchor or anchor in anchors, (file, anchor)
