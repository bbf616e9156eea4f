"""Results as pages, tables and charts. Nothing here imports JAX or MPI."""
