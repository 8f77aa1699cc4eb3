"""Running a program in shards, on the threads of this process or on the ranks of an MPI job."""
