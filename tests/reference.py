"""The three algorithms, written naively from their equations with nn.Linear, torch.distributions and stock Adam."""

import copy

import torch
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution


def make_network(weights_and_biases):
    layers = []
    for weight, bias in weights_and_biases:
        linear = nn.Linear(weight.shape[1], weight.shape[0])
        linear.load_state_dict({"weight": weight, "bias": bias})
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def copy_network(module):
    return make_network((layer.weight, layer.bias) for layer in module.net if isinstance(layer, nn.Linear))


def copy_critics(critics):
    return nn.ModuleList(map(copy_network, critics))


def minimise(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def compute_q_values(critics, obs, action):
    return [critic(torch.cat([obs, action], dim=1))[:, 0] for critic in critics]


def compute_minimum(tensors):
    return torch.stack(tensors).min(dim=0).values


class Reference:
    """Starts from an agent's weights, and shares nothing else with it."""

    def __init__(self, algorithm, args, agent):
        self.algorithm = algorithm
        self.args = args
        self.updates = 0
        self.actor = copy_network(agent.actor)
        self.critics = copy_critics(agent.critics)
        self.target_actor = copy.deepcopy(self.actor)
        self.target_critics = copy.deepcopy(self.critics)
        self.log_alpha = torch.zeros((), requires_grad=True)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), args.policy_lr)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), args.q_lr)
        self.alpha_optimizer = torch.optim.Adam([self.log_alpha], args.policy_lr)

    def get_alpha(self):
        return self.log_alpha.exp().item() if self.args.alpha is None else self.args.alpha

    def sample(self, obs):
        mean, log_std = self.actor(obs).chunk(2, dim=1)
        normal = Normal(mean, log_std.clamp(-20, 2).exp())
        policy = TransformedDistribution(normal, TanhTransform(cache_size=1))
        action = policy.rsample()
        return action, policy.log_prob(action).sum(dim=1)

    def compute_next_value(self, next_obs):
        if self.algorithm == "sac":
            action, log_prob = self.sample(next_obs)
            return (
                compute_minimum(compute_q_values(self.target_critics, next_obs, action)) - self.get_alpha() * log_prob
            )
        action = torch.tanh(self.target_actor(next_obs))
        if self.algorithm == "td3":
            noise = torch.randn(action.shape) * self.args.policy_noise
            action = torch.clip(action + torch.clip(noise, -self.args.noise_clip, self.args.noise_clip), -1, 1)
        return compute_minimum(compute_q_values(self.target_critics, next_obs, action))

    def update(self, obs, action, reward, next_obs, terminated):
        self.updates += 1
        with torch.no_grad():
            target = torch.where(terminated == 1, reward, reward + self.args.gamma * self.compute_next_value(next_obs))
        errors = [nn.functional.mse_loss(q, target) for q in compute_q_values(self.critics, obs, action)]
        losses = {"qf_loss": minimise(self.critic_optimizer, sum(errors)) / len(errors)}
        if self.algorithm == "td3" and self.updates % self.args.policy_frequency:
            return losses
        if self.algorithm == "sac":
            action, log_prob = self.sample(obs)
            loss = (self.get_alpha() * log_prob - compute_minimum(compute_q_values(self.critics, obs, action))).mean()
            if self.args.alpha is None:
                entropy = -action.shape[1] if self.args.target_entropy is None else self.args.target_entropy
                alpha_loss = (-self.log_alpha * (log_prob.detach() + entropy)).mean()
                minimise(self.alpha_optimizer, alpha_loss)
        else:
            loss = -compute_q_values(self.critics, obs, torch.tanh(self.actor(obs)))[0].mean()
        losses["actor_loss"] = minimise(self.actor_optimizer, loss)
        for target_network, network in [(self.target_actor, self.actor), (self.target_critics, self.critics)]:
            for old, new in zip(target_network.parameters(), network.parameters(), strict=True):
                old.data = self.args.tau * new.data + (1 - self.args.tau) * old.data
        return losses
