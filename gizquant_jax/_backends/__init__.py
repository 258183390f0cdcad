"""The code that runs an operation on one device, and the choice among its forms."""
