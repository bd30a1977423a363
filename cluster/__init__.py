"""The Ray layer: placement, worker groups, failure detection and tensor transfer. It knows nothing of RLHF."""
