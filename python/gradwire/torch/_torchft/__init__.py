"""A Sharer whose ranks are the replicas of torchft's present quorum."""
