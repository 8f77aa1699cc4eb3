"""What Tensor's methods do, on IR values. Nothing here knows the Tensor class."""
