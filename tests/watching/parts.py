"""What the zoo's scripts are built from."""

import linecache

import torch
from torch import nn


def mlp(inputs, outputs, *middle):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), *middle, nn.Linear(16, outputs))


def fit(loss_of, *networks, steps=12, lr=1e-2):
    weights = [weight for network in networks for weight in network.parameters()]
    optimiser = torch.optim.Adam(weights, lr)
    for step in range(steps):
        loss = loss_of(step)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


def blamed(finding):
    return linecache.getline(finding.where.file, finding.where.line)


def serious(report):
    return [str(finding) for finding in report.findings if finding.severity != "note"]
