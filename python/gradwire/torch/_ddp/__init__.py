"""The communication hook for DistributedDataParallel. `gradwire.torch` exports `attach` and `Handle`."""
