"""Which machines a request means."""

from pipeline.launch.hosts import Cluster, local_cluster, ssh_cluster
from pipeline.launch.job import Request
from pipeline.launch.slurm_allocation import is_in_allocation, slurm_cluster


def find_cluster(request: Request, ssh_hosts: str) -> Cluster:
    if ssh_hosts:
        return ssh_cluster(ssh_hosts, request.nodes, request.gpus)
    return (slurm_cluster if is_in_allocation() else local_cluster)(request.nodes, request.gpus)
