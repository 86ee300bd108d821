"""The path of one call, from the arrays that a user holds to its results."""
