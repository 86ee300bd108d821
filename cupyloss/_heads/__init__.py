"""A language model's head: a linear layer and a loss, whose logits need never be whole in memory.

The array library's own BLAS makes the logits a block at a time, one of our row losses overwrites
them with their gradient, and two more products pass that on to the layer's inputs.

A call's arguments are checked by `Head`, and `Tokens` leaves out the tokens that do not count. The
planner chooses the `Blocks`. An `Evaluation` walks them, with a `Layer` for the products and, for
each chunk of tokens, `Rows` for the loss. All of these reach NumPy, CuPy or PyTorch through a
`Library`.
"""
