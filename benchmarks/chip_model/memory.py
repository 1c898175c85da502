"""The most memory in use at once, from when each buffer is written to when it is last read."""

from collections.abc import Callable, Collection

from benchmarks.chip_model.fusion import ELEMENTWISE, Fusion
from benchmarks.chip_model.hlo import Op, Region
from benchmarks.chip_model.work import stored_bytes

#: These write into their first operand.
IN_PLACE = {"dynamic-update-slice", "scatter"}


def _buffers(fusions: list[Fusion], kept: Collection[Op]) -> dict[Op, list[Op]]:
    """For each value, the ops that allocated the buffers which hold it."""
    buffers: dict[Op, list[Op]] = {}
    for fusion in fusions:
        for op in fusion.outputs:
            held = [each for operand in fusion.inputs for each in buffers[operand]]
            if op.opcode == "get-tuple-element" and len(held) == len(op.operands[0].arrays):
                buffers[op] = [held[op.tuple_index]]
            elif held and (fusion.is_view or op.opcode == "while"):
                buffers[op] = held
            elif op.opcode in IN_PLACE and not any(x in kept for x in buffers[op.operands[0]]):
                buffers[op] = buffers[op.operands[0]]
            else:
                buffers[op] = [op]
    return buffers


def peak_bytes(
    region: Region, fusions: list[Fusion], donated: Collection[Op], scratch: Callable[[Op], int]
) -> int:
    """With its arguments and results. `scratch` gives what an op needs only while it runs."""
    arguments = {op for op in region.ops if op.opcode == "parameter"}
    buffers = _buffers(fusions, arguments.difference(donated))
    last_use = {
        buffer: time
        for time, fusion in enumerate(fusions)
        for op in (*fusion.inputs, *fusion.outputs)
        for buffer in buffers[op]
    }
    results = dict.fromkeys(buffers[region.root])
    # A result is written over a donated argument of its size, so only the argument is counted.
    spare = [op.bytes for op in donated if op not in results]
    sizes = {buffer: stored_bytes(buffer) for buffer in last_use if buffer not in arguments}
    for buffer in (each for each in results if each not in arguments):
        if buffer.bytes in spare:
            spare.remove(buffer.bytes)
            sizes[buffer] = 0

    peak = used = sum(op.bytes for op in arguments)
    for time, fusion in enumerate(fusions):
        touched = {each for op in (*fusion.inputs, *fusion.outputs) for each in buffers[op]}
        made = [sizes.get(op, 0) for op in fusion.outputs if buffers[op] == [op]]
        freed = [sizes.get(x, 0) for x in touched if last_use[x] == time and x not in results]
        overwritten = 0
        if fusion.outputs[0].opcode in ELEMENTWISE and not fusion.product:
            overwritten = sum(min(made.count(size), freed.count(size)) * size for size in set(made))
        used += sum(made)
        peak = max(peak, used - overwritten + sum(map(scratch, fusion.outputs)))
        used -= sum(freed)
    return peak
