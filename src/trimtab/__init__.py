"""Reinforcement learning in PyTorch: fast, checked, and exactly resumable."""
