"""numba kernels around micro-kernels that emit LLVM vector code.

A kernel is built for a `Variant`, by a function that returns `kernel(arguments, task, tasks,
scratch)`. That reads its record of arguments from an address, and does its share of the work.
A `@microkernel` is an inner loop. Its Python runs once, when it is compiled, and writes LLVM code
through the emitter `e`. Kernels call it with `tag`, the variant as a string.

Every floating-point sum here has an order that depends only on the model and the token's
position. Tiles and tasks split outputs, never a sum, and LLVM may not reassociate.
"""
