"""The shapes and checks of the losses that have kernels of their own."""
