"""Our declarations of NCCL, and our loading of it, against the real header and library."""

import sys

import pytest

from native_build.units import HOST_FLAGS, ROOT, host_compiler
from paddle_moe.ops.native import library, paddle
from tests.support.processes import execute

# What the calling convention sees of each type: a pointer, an integer, or a struct of some size.
_COMPARISON = """
#include <nccl.h>

#include <type_traits>

#include "gpu/nccl.h"

template <size_t> struct Bytes {};
template <class T>
using Passed = std::conditional_t<
    std::is_pointer_v<T>, void*,
    std::conditional_t<std::is_class_v<T>, Bytes<sizeof(T)>,
                       std::conditional_t<std::is_enum_v<T>, Bytes<sizeof(T)>*, T>>>;
template <class R, class... A> Passed<R> (*convention(R (*)(A...)))(Passed<A>...);

using namespace pm::gpu::nccl;
#define COMPARE(name, ...)                                                \\
  static_assert(std::is_same_v<decltype(convention(Library{}.name)),      \\
                               decltype(convention(nccl##name))>, #name);
PM_FOR_EACH_NCCL_FUNCTION(COMPARE)

#define SAME(name) static_assert(int(k##name) == int(nccl##name));
SAME(Success) SAME(Sum) SAME(Int8) SAME(Float16) SAME(Float32)
static_assert(int(kBFloat16) == int(ncclBfloat16));
"""
# The header needs only these of CUDA's types.
_CUDA_HEADERS = {
    "cuda_runtime.h": "#include <cstddef>\ntypedef void *cudaStream_t, *cudaEvent_t;",
    "cuda_fp16.h": "",
    "cuda_bf16.h": "#define __CUDA_BF16_TYPES_EXIST__",
}


@pytest.fixture(scope="module")
def nccl():
    folder = ROOT / "build/nccl"
    if not folder.exists():
        install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder]
        execute([*install, "nvidia-nccl-cu12"], timeout=1200)
    return folder / "nvidia/nccl"


@pytest.mark.slow
def test_our_declarations_match_the_header(nccl, tmp_path):
    for name, text in {**_CUDA_HEADERS, "compare.cc": _COMPARISON}.items():
        (tmp_path / name).write_text(text + "\n")
    flags = [*HOST_FLAGS, f"-I{tmp_path}", f"-I{nccl / 'include'}", "-fsyntax-only"]
    execute([*host_compiler(), *flags, tmp_path / "compare.cc"])


@pytest.mark.slow
@pytest.mark.gpu_only
def test_the_real_library_has_every_function(nccl, backend):
    assert library.load_nccl(paddle.zeros([1]), str(nccl / "lib/libnccl.so.2"), False) == bytes(128)


@pytest.mark.gpu_only
@pytest.mark.parametrize(
    ("path", "error"), [("/no/libnccl.so", "No such file"), ("libm.so.6", "has no ncclGet")]
)
def test_a_wrong_library_is_an_error(backend, path, error):
    with pytest.raises(ValueError, match=error):
        library.load_nccl(paddle.zeros([1]), path, True)
