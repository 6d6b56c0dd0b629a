"""The check of PPO's probability ratio, and the healthy designs that it must allow for."""
