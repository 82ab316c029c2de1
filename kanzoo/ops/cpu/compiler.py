"""Compiles a loop with Numba into object code that loads without Numba, whose start-up takes half a second."""

import importlib
from collections.abc import Sequence

import llvmlite.binding as llvm
import numba
import torch
from llvmlite import ir
from numba import types

from kanzoo.ops.codegen.program import Program
from kanzoo.ops.cpu.launch import ENTRY_SYMBOL, ArgumentType, create_target_machine
from kanzoo.ops.cpu.vectors import INT64, ConstantType

_NUMBA_TYPES = {
    torch.float32: types.CPointer(types.float32),
    torch.float64: types.CPointer(types.float64),
    int: types.int64,
    None: types.none,
}


def compile_loop(name: str, argument_types: Sequence[ArgumentType], constants: Sequence[Program | int]) -> bytes:
    """Return object code for `ENTRY_SYMBOL(begin, end, words)`, where `words` has 64 bits for each argument."""
    module_name, function_name = name.split(".")
    loop = getattr(importlib.import_module(f"kanzoo.ops.cpu.{module_name}"), function_name)
    numba_types = [*(_NUMBA_TYPES[kind] for kind in argument_types), *map(ConstantType, constants)]
    compiled = numba.cfunc(types.void(types.int64, types.int64, *numba_types), error_model="numpy")(loop)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    module.link_in(llvm.parse_assembly(str(_create_entry_module(compiled.native_name, numba_types))))
    return _emit_object_code(module)


def _create_entry_module(loop_symbol: str, numba_types: Sequence[types.Type]) -> ir.Module:
    """Define the entry function, which unpacks `words` and calls the loop. `None` and constants are null pointers."""
    module, pointer_type = ir.Module(), ir.IntType(8).as_pointer()
    module.triple = llvm.get_process_triple()
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [INT64, INT64, INT64.as_pointer()]), ENTRY_SYMBOL)
    builder, (*arguments, words) = ir.IRBuilder(entry.append_basic_block()), entry.args
    for index, numba_type in enumerate(numba_types):
        word = INT64(0) if isinstance(numba_type, ConstantType) else builder.load(builder.gep(words, [INT64(index)]))
        arguments.append(word if numba_type == types.int64 else builder.inttoptr(word, pointer_type))
    loop_type = ir.FunctionType(pointer_type, [argument.type for argument in arguments])
    builder.call(ir.Function(module, loop_type, loop_symbol), arguments)
    builder.ret_void()
    return module


def _emit_object_code(module: llvm.ModuleRef) -> bytes:
    """Return object code that does not need Numba's runtime. A loop cannot raise, so exception handling is removed."""
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != ENTRY_SYMBOL and not value.name.startswith("llvm."):
            value.linkage = "internal"
    machine, passes = create_target_machine(), llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    # An unresolved symbol would abort the process that loads the code.
    for function in module.functions:
        if function.name.startswith(("numba_", "NRT_", "Py")):
            raise RuntimeError(f"the loop calls {function.name} from Numba's runtime")
    return machine.emit_object(module)
