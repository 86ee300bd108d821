"""The machinery behind `getitem_backward`: reading an index, checking a call, and running it."""
