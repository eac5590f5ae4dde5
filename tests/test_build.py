import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

import paddle_moe
from paddle_moe import LLM, ops
from paddle_moe.ops.native import library, paddle
from tests.support.processes import ROOT, execute, python


def copy_sources(target):
    for name in execute(["git", "ls-files"], cwd=ROOT).stdout.splitlines():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, target / name)
    return target


def test_no_isa_shares_a_symbol_with_another():
    """The linker would keep one copy of such a symbol, perhaps the one built for AVX-512."""
    for isa in ops.available_isas():
        objects = list((ROOT / "build/native" / isa).glob("*.o"))
        assert objects
        symbols = execute(
            ["nm", "--defined-only", "--extern-only", "--just-symbols", *objects]
        ).stdout.split()
        foreign = [name for name in symbols if f"{len(isa)}{isa}" not in name]
        assert set(foreign) <= {"DW.ref.__gxx_personality_v0", "__clang_call_terminate"}


@pytest.mark.parametrize("fault", ["removed", "other Paddle"])
def test_a_library_that_cannot_load_says_why(tmp_path, fault):
    package = tmp_path / "paddle_moe"
    shutil.copytree(Path(paddle_moe.__file__).parent, package)
    built = "2.6.2" if fault == "other Paddle" else paddle.__version__
    (package / "_build.json").write_text(json.dumps({"paddle": built}))
    if fault == "removed":
        (package / Path(library.__file__).name).write_bytes(b"")
    error = python(
        "from paddle_moe.ops import linear", cwd=tmp_path, check=False
    ).stderr.splitlines()[-1]
    assert f"built against Paddle {built}, running on Paddle {paddle.__version__}" in error
    assert ("file too short" in error) == (fault == "removed")


def test_a_syntax_error_stops_the_build_with_the_compilers_message(tmp_path):
    shutil.copytree(ROOT / "native_build", tmp_path / "native_build")
    (tmp_path / "csrc/cpu").mkdir(parents=True)
    (tmp_path / "csrc/common").mkdir()
    (tmp_path / "csrc/common/errors.cc").touch()
    (tmp_path / "csrc/cpu/broken.cc").write_text("int broken = ;")
    done = execute(
        [sys.executable, "-m", "native_build"], cwd=tmp_path, env={"MAX_JOBS": "1"}, check=False
    )
    assert done.returncode == 1
    assert "broken.cc:1" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_compiler_without_avx512_builds_the_rest(tmp_path):
    compiler = tmp_path / "old-c++"
    compiler.write_text('#!/bin/sh\ncase "$*" in *avx512vnni*) exit 1;; esac\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    sources = copy_sources(tmp_path / "sources")
    execute([sys.executable, "-m", "native_build"], cwd=sources, env={"CXX": str(compiler)})
    found = python(
        "from paddle_moe import ops; print(*ops.available_isas())", cwd=sources
    ).stdout.split()
    assert found == [isa for isa in ops.available_isas() if isa != "avx512"]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["folder", "wheel", "git"])
def test_an_install_runs_from_any_folder(tmp_path, model_folder, way):
    sources, programs = copy_sources(tmp_path / "my sources"), tmp_path / "env/bin"
    execute([sys.executable, "-m", "venv", programs.parent])
    requirement = f"{sources}[cpu]"
    if way == "wheel":
        execute([programs / "pip", "wheel", "--no-deps", "-w", tmp_path, sources])
        [wheel] = tmp_path.glob("*.whl")
        assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {
            "paddle_moe"
        }
        requirement = f"{wheel}[cpu]"
    if way == "git":
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "all"],
        ):
            execute(["git", *step], cwd=sources)
        requirement = f"paddle_moe[cpu] @ git+{sources.as_uri().replace('//', '//localhost', 1)}"
    execute([programs / "pip", "install", requirement], timeout=1800)
    shutil.rmtree(sources)

    [installed] = programs.parent.glob("lib/*/site-packages/paddle_moe/_native*")
    assert "PATH)" not in execute(["readelf", "-d", installed]).stdout
    folder = model_folder("granite")
    options = ["--prompt", "hi", "--chat_template", "none", "--max_length", "64"]
    done = execute(
        [programs / "paddle-moe", "generate", "--model_name_or_path", folder, *options], cwd="/"
    )
    assert (done.stdout.split(), done.stderr) == (LLM(folder).generate("hi")[0].text.split(), "")
    shutil.rmtree(programs.parent)


def test_a_hip_build_beside_the_cpu_paddle_names_the_paddle_it_needs():
    done = execute([sys.executable, "setup_hip.py", "build_ext"], cwd=ROOT, check=False)
    assert done.returncode == 1 and "needs paddlepaddle-dcu" in done.stderr


def test_a_cpu_build_beside_a_gpu_paddle_says_how_to_rebuild(model_folder, monkeypatch):
    with pytest.raises(ValueError, match="this Paddle is for CPU"):
        LLM(model_folder("llama"), device="gpu")
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: 1)
    with pytest.raises(ValueError, match=r"--no-build-isolation.*setup_hip\.py install"):
        LLM(model_folder("llama"))
    assert LLM(model_folder("llama"), device="cpu").generate("hi")[0].token_ids
