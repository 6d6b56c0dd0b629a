"""Checks an on-policy update's actions, returns and advantages against the logged rollout."""
