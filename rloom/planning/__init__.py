"""What a job needs of a cluster, worked out from its models' configs alone."""
