"""The products, as Python calls them.

binding   loads the ops
api       `gemm`, `gemm_`, `grouped_gemm` and `fused_gemm`
call      turns a function and its inputs into the arguments of the op; `scales` sorts the scales
terms     the operands of a sum; `products` has bare ones for the library's own use
formula   makes a program of `gemm`'s formula, where a transform is a function
autograd  the gradients of a program's call
float8    `quantize`, and products of quantised operands
four_bit  `quantize_weight`, which makes a `quantized_weight`
operands  their types, and autocast; `transforms` are functions of one tensor
unfused   runs a call in plain PyTorch, where no kernel of ours does
vendor    the vendor's products, for the blocks
plans     `explain` and `tiles`
"""
