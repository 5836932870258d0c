"""Files, folders and locks, on a disk or in a bucket. Only this package tells the two apart for a run."""
