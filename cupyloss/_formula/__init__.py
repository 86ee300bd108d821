"""Turn a few lines of NumPy into a functor, with its derivatives.

A formula is called once on stand-ins for its arrays (`tracing`), which record a graph (`graph`) of
operations (`functions`, `accumulators`). `program` adds the derivatives. `hip` writes the result
out for the skeletons, and `evaluation` runs it on NumPy. `formula` keeps one result for each way
through the function, and `losses` has the decorators.
"""
