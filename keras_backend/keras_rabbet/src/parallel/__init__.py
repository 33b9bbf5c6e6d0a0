"""Data parallelism: `keras.distribution.DataParallel` on the ranks of an MPI job."""
