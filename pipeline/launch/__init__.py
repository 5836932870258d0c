"""Starting a job's nodes on this machine, over ssh or under SLURM."""
