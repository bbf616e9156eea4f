"""Data sources, the sampler and the loader process. Nothing here imports JAX or MPI."""
