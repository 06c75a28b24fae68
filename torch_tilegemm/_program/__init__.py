"""Programs: Python functions that run inside a product's kernel.

formula       makes a program of `gemm`'s formula, where a transform is a function
call          checks the arguments of `fused_gemm`, and asks `trace` for the program
trace         runs the function under `recorder` and `watcher`, unless `fingerprint` knows it
dynamo        does that under torch.compile
graph, table  the program as data, and its operations
gradient      the programs of its gradients, which `autograd` runs
evaluate      runs a graph unfused
emit, compile turn it into a kernel
"""

from .call import function_of, run_into, text_of, value_and_gradient

__all__ = ["function_of", "run_into", "text_of", "value_and_gradient"]
