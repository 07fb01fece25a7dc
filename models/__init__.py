"""Load, run and save the policy, critic and reference; the scorers. Internal."""
