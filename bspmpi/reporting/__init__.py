"""The report command. It imports neither JAX nor MPI."""
