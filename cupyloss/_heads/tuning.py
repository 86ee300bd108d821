"""Every number by which the heads choose and cut their blocks."""

# Memory.
DEFAULT_MEMORY = 2**32
"""What a call without a `max_memory` aims for."""
LEAST_ROOM = 2**31
"""What such a call may use beyond the least that it needs, if that is over half of its aim."""
POLICY_ROOM = 2**27
"""What such a call for a trained policy may use beyond the sums of its gradients."""
COMPILED_SUMS = 3 * 2**28
"""The most float32 sums of gradients that a compiled forward pass leaves for its backward pass."""
KERNEL_BYTES = 2**20
"""A row loss's own workspace on a GPU."""
CHUNK_BYTES = 2**13
"""The results of one chunk. PyTorch gives each at least 512 bytes of a GPU."""
HOST_BLOCKS = 24
"""The NumPy maths of a row loss holds no more blocks than this at once."""
HOST_NUMBERS = 2**13
"""The small arrays and Python objects of a call on the CPU, counted in floats."""
TOKEN_VECTORS, COUNTED_VECTORS, RANK_VECTORS = 12, 36, 20
"""The floats alive at once for each token, each token that counts, and each of those per rank."""
ID_VECTORS = 14
"""The same for each id of a token. Those of the chunk at hand have twice as many more."""

# The sides of blocks.
WORD_UNIT = 64
"""BLAS is several times as quick on rows of logits that are a multiple of this long."""
TOKEN_UNIT = 128
"""The side of the tiles in which BLAS works."""
VECTOR_WORDS = 8
"""The 16-bit numbers in one aligned load. A product whose sides are no multiple of it is slow."""
HOST_TILE, DEVICE_TILE = 256, 1024
"""The side of the tiles that are widened to float32 where BLAS has no 16-bit product."""
CLASS_BITS = 4
"""Token counts that round up to the same leading bits share a plan."""

# Time, in the bytes that memory would move meanwhile, on the data-centre cards of both makers.
OPERATIONS_PER_BYTE = {2: 170, 4: 12, 8: 12}
"""By the size of an element."""
LAUNCH_BYTES = 20e6
SLICE_LAUNCHES = 100
"""Between the two walks over slices, the array library does arithmetic on vectors."""
AS_QUICK = 1.01
"""A plan that takes this much longer than the quickest is taken if it is smaller."""
