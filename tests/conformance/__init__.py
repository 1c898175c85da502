"""Runs PyTorch's own test databases on the device and on the CPU, and compares them."""
