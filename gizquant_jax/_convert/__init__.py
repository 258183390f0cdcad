"""Converting a checkpoint tensor by tensor, behind `gizquant convert`."""
