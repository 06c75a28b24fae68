"""How routing, the commands and the tools time, make operands and compare.

shape      a product's sizes, type, layout and epilogue
workload   a shape's inputs, our call, and stock PyTorch's ways to the same result
compound   the same for a 4-bit weight, and for a sum
tolerance  whether two results agree, and how far apart they are
timing     contenders take turns: a call's time on the host and the GPU, and a whole step's
graphs     a product's time on the GPU alone, replayed from CUDA graphs
power      the same at the power limit, with the clock and the joules
usage      a step's kernels and memory
"""
