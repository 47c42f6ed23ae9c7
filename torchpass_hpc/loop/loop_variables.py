"""Reads the variables of the `for` loop around a block, to see whether a replacement is on the same turn."""

import dis
import functools
from types import CodeType, FrameType

from torchpass_hpc.state import digest


def loop_variables(frame: FrameType) -> digest.Digest:
    """The batch if the loop yields one, since a resumed `enumerate` may count afresh; else its numbers."""
    scope = {**frame.f_globals, **frame.f_locals}
    values = {
        name: scope[name] for name in _targets(frame.f_code, frame.f_lasti) if name != "_" and name in scope
    }
    numbers = {name: value for name, value in values.items() if isinstance(value, int)}
    return digest.digest(values, tensors_only=True) or digest.digest(numbers)


@functools.cache
def _targets(code: CodeType, offset: int) -> list[str]:
    instructions = list(dis.get_instructions(code))
    heads = [
        position
        for position, instruction in enumerate(instructions)
        if instruction.opname == "FOR_ITER" and instruction.offset < offset < instruction.argval
    ]
    names: list[str] = []
    for instruction in instructions[heads[-1] + 1 :] if heads else ():
        if instruction.opname == "STORE_FAST_STORE_FAST":
            names += instruction.argval
        elif instruction.opname == "STORE_FAST_LOAD_FAST":
            return [*names, instruction.argval[0]]
        elif instruction.opname.startswith("STORE_"):
            names.append(instruction.argval)
        elif not instruction.opname.startswith(("UNPACK_", "EXTENDED_ARG")):
            break
    return names
