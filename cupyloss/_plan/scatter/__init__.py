"""The strategies of `getitem_backward`."""
