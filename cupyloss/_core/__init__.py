"""What a call is, in terms of layouts alone: operands, checks and the shapes of results."""
