"""Convolution and pooling kernels, and the choice between them on each platform."""
