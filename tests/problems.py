"""One call of an operator, held as data so that a backend and an oracle can both answer it."""

from dataclasses import dataclass, field, replace

import numpy as np

import cupyloss
from tests import probes
from tests.arrays import address

GETITEM = "getitem_backward"
VALUE, BACKWARD, FUSED, HESSIAN = "__call__", "backward", "value_and_grad", "grad_and_hessian"


@dataclass(frozen=True)
class OnHost:
    """An array that stays in NumPy whatever the backend, for the operator to upload."""

    array: np.ndarray


def map_arrays(function, value, on_host=lambda array: array):
    """Apply `function` to each NumPy array in a nest of tuples and dicts."""
    if isinstance(value, OnHost):
        return on_host(value.array)
    if isinstance(value, np.ndarray):
        return function(value)
    if isinstance(value, tuple):
        return tuple(map_arrays(function, item, on_host) for item in value)
    if isinstance(value, dict):
        return {name: map_arrays(function, item, on_host) for name, item in value.items()}
    return value


def leaves(value):
    """Return the entries of a nest of tuples and dicts, in order."""
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


@dataclass(frozen=True)
class Problem:
    operator: str
    inputs: dict
    """The positional arguments, by name."""
    options: dict = field(default_factory=dict)
    """The keywords. `wrt` and `grad_output` go only to the calls that take them."""

    @property
    def function(self):
        return getattr(probes if self.operator.endswith("probe") else cupyloss, self.operator)

    @property
    def first(self):
        return next(iter(self.inputs.values()))

    def on(self, backend):
        """Return this problem with copies of its arrays on `backend`."""
        inputs, options = map_arrays(backend.asarray, (self.inputs, self.options))
        return replace(self, inputs=inputs, options=options)

    def but(self, **changes):
        """Return this problem with some arguments replaced or added."""
        inputs = {name: changes.pop(name, value) for name, value in self.inputs.items()}
        return replace(self, inputs=inputs, options=self.options | changes)

    def _repr_pretty_(self, printer, cycle):
        """Have Hypothesis show what a plan depends on, which an array's own `repr` leaves out."""

        def layout(array):
            return f"{array.dtype}{array.shape} strides {array.strides} at {address(array) % 16}"

        arguments = map_arrays(layout, self.inputs | self.options, lambda x: f"host {layout(x)}")
        printer.text(f"{self.operator}: {arguments}")

    def call(self, method=VALUE):
        arguments, options = list(self.inputs.values()), dict(self.options)
        if method == BACKWARD:
            arguments.insert(0, options.pop("grad_output", 1.0))
        elif method != FUSED:
            options.pop("grad_output", None)
            options.pop("wrt", None)
        return getattr(self.function, method)(*arguments, **options)

    def results(self, backend, method=VALUE):
        """Make the call on `backend`, and return every array of its result on the host."""
        return [backend.asnumpy(array) for array in leaves(self.on(backend).call(method))]
