"""Learning from logs: recording them, DQN, and the models that counterfactual estimates use."""
