"""Losses and updates: PPO, SFT and the reward model. Internal."""
