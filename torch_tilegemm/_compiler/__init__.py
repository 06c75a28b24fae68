"""`torch.compile(backend="tilegemm")`: Inductor, with our rewrites of its graphs.

backend     applies them, and hands the graph on

On Dynamo's graph, before autograd:
  logits    a linear layer and its cross-entropy become the fused loss
  float8    linear layers and gated MLPs become their float8 forms

On the joint graph:
  saving    what backward's program can store again is not kept

On the graphs of forward and backward, in the order that `products` runs them:
  four_bit  bitsandbytes' ops become plain products
  operands  equal operands get one node
  sums      products that are added become the `terms` of one
  region    finds the elementwise work beside a product, which `replay` makes a program of
  narrow    narrow products share their large operand
  calls     each product becomes a call of our ops, if that pays
  reuse     a weight is quantised once, and results overwrite what was recomputed for them

`reductions` finds the graphs in which Inductor should split none. `nodes` reads a graph and `edits`
changes it. `backend` and `products` load the compiler, so the package does not import them.
"""
