"""The hook for FSDP2, in place of its all-reduce across replicas."""
