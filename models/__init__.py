"""Model families, and the layers and kernels that they share."""
