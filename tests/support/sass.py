"""Reads the instructions of compiled CUDA kernels."""

import re
from collections import Counter

from tests.support.processes import execute

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?([A-Z][A-Z0-9_]*)(.*?);")


def kernels(path, architecture):
    """Maps each kernel's mangled name to its instructions: address, opcode and the rest."""
    text = execute(["cuobjdump", "-sass", "-arch", architecture, path]).stdout
    return {
        function.split()[0]: [
            (int(at, 16), *parts) for at, *parts in _INSTRUCTION.findall(function)
        ]
        for function in text.split("Function : ")[1:]
    }


def main_loops(path, architecture):
    """Maps each kernel with MMAs to the opcodes of the shortest loop that holds all of them."""
    loops = {}
    for mangled, code in kernels(path, architecture).items():
        mmas = [at for at, op, _ in code if op == "HMMA"]
        if not mmas:
            continue
        branches = [(int(rest.split()[-1], 16), at) for at, op, rest in code if op == "BRA"]
        around = [(start, end) for start, end in branches if start <= mmas[0] and mmas[-1] < end]
        start, end = min(around, key=lambda loop: loop[1] - loop[0])
        name = re.sub(r"pm::gpu::|\(pm::CodeType\)", "", execute(["c++filt", mangled]).stdout)
        loops[name] = Counter(op for at, op, _ in code if start <= at <= end)
    return loops
