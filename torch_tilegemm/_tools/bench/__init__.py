"""What `bench` and `tune` share.

shapes    the built-in suites, and shape lists from users
workload  a shape's inputs, our call, and stock PyTorch's ways to the same result
timing    times contenders in turns
measure   one shape, checked and timed
blocks    the fused blocks, beside their bare products and eager PyTorch
report    table, JSON and plot
"""
