"""A language model's head: a linear layer and a loss, whose logits need never be whole in memory.

The array library's own BLAS makes the logits a block at a time, one of our row losses overwrites
them with their gradient, and two more products pass that on to the layer's inputs.
"""
