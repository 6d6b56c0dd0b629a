"""Scripts for two ranks. Run under torchrun, it watches each, and prints the reports as JSON."""

import contextlib
import gc
import json
import random
import sys

import gymnasium
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributions import Categorical
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import workbench

CASES = {}


def case(code=None, *says):
    def register(script):
        CASES[script.__name__] = script, code, says
        return script

    return register


def network(seed, then):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    torch.manual_seed(then)
    return model


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= 2


def fit(model, batch=lambda: torch.randn(16, 4), shared=None, lr=0.01, steps=8, after=None):
    optimiser = torch.optim.Adam(model.parameters(), lr)
    for step in range(steps):
        optimiser.zero_grad()
        loss = (model(torch.as_tensor(batch(), dtype=torch.float32)) - 1).pow(2).mean()
        loss.backward()
        average(w.grad for w in (model.parameters() if shared is None else shared))
        optimiser.step()
        if after:
            after(step)


def reinforce(policy, envs, observation):
    optimiser = torch.optim.SGD(policy.parameters(), 0.01)
    for _ in range(4):
        loss = 0
        for _ in range(4):
            law = Categorical(logits=policy(torch.as_tensor(observation)))
            action = law.sample()  # acts
            observation, reward, *_ = envs.step(action.numpy())
            loss -= (law.log_prob(action) * torch.as_tensor(reward)).mean()
        optimiser.zero_grad()
        loss.backward()
        average(weight.grad for weight in policy.parameters())
        optimiser.step()


def cartpoles(seed):
    envs = gymnasium.make_vec("CartPole-v1", 3, vectorization_mode="sync")
    return envs, envs.reset(seed=seed)[0]


@case()
def common_start_then_own_seeds(rank):
    gymnasium.make("CartPole-v1").reset(seed=99)  # for evaluation
    reinforce(network(0, 1 + rank), *cartpoles(3 * rank))


@case("rank.duplicate", "noise for their actions", "seed 5", "# acts")
def one_torch_seed(rank):
    reinforce(network(0, 5), *cartpoles(3 * rank))


@case("rank.duplicate", "3 of 3 environments", "seed 7")
def one_environment_seed(rank):
    reinforce(network(0, rank), *cartpoles(7))


@case("rank.duplicate", "2 of 3 environments", "rank 0's environment 1", "rank 1's environment 0")
def overlapping_environment_seeds(rank):
    reinforce(network(0, rank), *cartpoles(rank))


@case("rank.duplicate", "same random state")
def one_seed_for_batched_environments(rank):
    class Drift:
        def reset(self):
            self.state = torch.rand(5, 4, generator=torch.Generator().manual_seed(1))
            return self.state

        def step(self, action):
            self.state = self.state + 0.1 * torch.as_tensor(action)[:, None]
            return self.state, self.state[:, 0], torch.zeros(5, dtype=torch.bool), {}

    envs = Drift()
    reinforce(network(0, rank), envs, envs.reset())


@case("rank.duplicate", "numpy.random")
def one_numpy_seed(rank):
    np.random.seed(0)
    fit(network(0, rank), lambda: torch.randn(16, 4) + torch.tensor(np.random.randn(16, 4)))


@case("rank.duplicate", "`noise`", "losses are identical")
def one_seed_for_a_generator(rank):
    noise = np.random.default_rng(3)
    fit(network(0, rank), lambda: noise.normal(size=(16, 4)))


@case("rank.duplicate", "Python's random")
def one_python_seed(rank):
    random.seed(0)
    fit(network(0, rank), lambda: torch.randn(16, 4) * random.random())


@case("rank.duplicate", "workbench.Sampler")
def one_sampler_seed(rank):
    sampler = workbench.Sampler(seed=0, device="cpu")
    fit(network(0, rank), lambda: sampler.sample(torch.rand(16, 4, 3)))


@case("rank.duplicate", "same data")
def one_batch(rank):
    model, data = network(0, 0), torch.randn(16, 4)
    fit(model, lambda: data)


@case()
def common_seeds_that_are_never_drawn_from(rank):
    random.seed(0)
    np.random.seed(0)
    noise = np.random.default_rng(rank)
    fit(network(0, 0), lambda: noise.normal(size=(16, 4))[np.random.permutation(16)])


@case()
def one_draw_shared_out(rank):
    fit(network(0, 0), lambda: torch.randn(32, 4)[16 * rank : 16 * rank + 16])


@case()
def distributed_sampler(rank):
    model = DistributedDataParallel(network(rank, 0))
    data = TensorDataset(torch.randn(32, 4))
    loader = DataLoader(data, 16, sampler=DistributedSampler(data))
    fit(model, lambda: next(iter(loader))[0], shared=[])


@case("rank.diverged", "from the start", "never started from the same")
def never_broadcast(rank):
    fit(network(rank, 2 + rank))


@case("rank.diverged", "differ in model.2.bias, since optimiser step", "other parameters")
def left_out(rank):
    model = network(0, rank)
    fit(model, shared=list(model.parameters())[:-1])


@case("rank.diverged", "lr is 0.01 on rank 0 and 0.02 on rank 1")
def own_learning_rates(rank):
    fit(network(0, rank), lr=0.01 * (1 + rank))


@case("rank.diverged", "its own gradients")
def around_the_wrapper(rank):
    fit(DistributedDataParallel(network(rank, 2 + rank)).module, shared=[])


@case("rank.diverged", "exchange neither")
def never_synchronised(rank):
    fit(network(rank, 2 + rank), shared=[])


@case("rank.diverged", "model.0.weight, since optimiser step 4", "something else")
def changed_on_one_rank(rank):
    model = network(0, rank)
    fit(model, after=lambda step: rank and step == 4 and model[0].weight.data.mul_(0.9))


@case()
def periodic_averaging(rank):
    model = network(0, rank)
    weights = [weight.data for weight in model.parameters()]
    fit(model, shared=[], steps=100, after=lambda step: step % 37 == 36 and average(weights))


@case()
def separate_models(rank):
    fit(network(rank, 2 + rank), shared=[])
    dist.all_gather_object([None, None], rank)


@case()
def sharded_optimiser(rank):
    model = DistributedDataParallel(network(0, rank))
    optimiser = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    for _ in range(6):
        optimiser.zero_grad()
        model(torch.randn(16, 4)).pow(2).mean().backward()
        optimiser.step()


@case()
def one_model_in_two_parts(rank):
    class Summed(nn.Sequential):
        def forward(self, batch):
            part = super().forward(batch)
            total = part.detach().clone()
            dist.all_reduce(total)
            return total + (part - part.detach())

    fit(Summed(*network(rank, 0)), shared=[])


@case("shape.broadcast", "Rank 1: ")
def a_fault_on_one_rank(rank):
    model = network(0, rank)
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    value, target = model(torch.randn(16, 4)).sum(1, keepdim=bool(rank)), torch.randn(16)
    (value - target).pow(2).mean().backward()
    average(weight.grad for weight in model.parameters())
    optimiser.step()


@case()
def best_weights_loaded_on_one_rank(rank):
    model = network(0, rank + 1)
    fit(model)
    if rank == 0:
        model.load_state_dict(network(1, 1).state_dict())


@case()
def uneven_numbers_of_steps(rank):
    model = DistributedDataParallel(network(rank, rank + 1))
    with model.join():
        fit(model, shared=[], steps=5 + 3 * rank)


@case()
def common_noise_for_the_weights(rank):
    model, common = network(0, rank + 1), torch.Generator().manual_seed(7)

    def perturb(step):
        for weight in model.parameters():
            weight.data += 0.001 * torch.randn(weight.shape, generator=common)

    fit(model, after=perturb)


@case("rank.duplicate", "learn from the same data", "warning")
def one_gathered_batch(rank):
    def batch():
        dist.all_gather(parts := [torch.empty(8, 4), torch.empty(8, 4)], torch.randn(8, 4))
        return torch.cat(parts)

    fit(network(0, rank + 1), batch, shared=[])


def spoiled_gradient(wrap, shared, rank):
    model = wrap(network(0, rank))
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(5):
        optimiser.zero_grad()
        (model(torch.randn(16, 4)).pow(2) * (1 - rank * (step == 3))).sqrt().mean().backward()
        average(weight.grad for weight in model.parameters() if shared)
        optimiser.step()


@case("value.nan", "Rank 1: ", "sqrt")
def nan_through_ddp(rank):
    spoiled_gradient(DistributedDataParallel, False, rank)


@case("value.nan", "Rank 1: ", "sqrt")
def nan_through_an_all_reduce(rank):
    spoiled_gradient(lambda model: model, True, rank)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    gc.freeze()  # Each watch searches all objects, and these are only the libraries.
    reports = {}
    for name, (script, *_) in CASES.items():
        random.seed()
        np.random.seed()
        with contextlib.suppress(workbench.TrainingStoppedError), workbench.watch() as report:
            script(dist.get_rank())
        dist.barrier()
        reports[name] = report.to_dict()
    if dist.get_rank() == 0:
        json.dump(reports, sys.stdout, default=str)
    dist.destroy_process_group()
