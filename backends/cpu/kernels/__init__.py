"""numba kernels around micro-kernels that emit LLVM vector code.

Every floating-point sum here has an order that depends only on the model and the token's
position. Tiles and tasks split outputs, never a sum, and LLVM may not reassociate.
"""
