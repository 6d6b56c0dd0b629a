import torch

critic = torch.nn.Linear(4, 1)
optimiser = torch.optim.SGD(critic.parameters(), 0.01)
for step in range(3):
    loss = (critic(torch.randn(16, 4))[:, 0] - torch.randn(16)).pow(2).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    print(f"step={step} loss={loss.item():.3f}")
