"""A new algorithm from Corral's parts: corral train examples/td3.py:TD3 env=Pendulum-v1 stop.steps=20000

TD3 (Fujimoto et al. 2018) trains a deterministic actor through the lower of two critics. The parts bring
checkpoints, resuming, workers, evaluation, videos and export.
"""

from typing import Any

import torch
from torch import Tensor, nn

import corral
from corral import kit


class TD3Config(kit.OffPolicyConfig):
    noise: float = 0.1
    """The std with which actions explore, where -1 to 1 spans their range."""
    target_noise: float = 0.2
    """The std of the noise that smooths the actions in targets."""
    actor_delay: int = 2
    """Updates of the critics for each one of the actor and the targets."""


class Critics(nn.Module):
    def __init__(self, inputs: int, config: TD3Config) -> None:
        super().__init__()
        self.twins = nn.ModuleList(kit.build_network(config.model, inputs, 1) for _ in range(2))

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        """[2, batch]: each critic's values."""
        inputs = torch.cat([features, actions], dim=1)
        return torch.stack([twin(inputs)[:, 0] for twin in self.twins])


class TD3(corral.Algorithm):
    config_class = TD3Config

    def __init__(self, config: TD3Config) -> None:
        super().__init__(config)
        self.envs = kit.make_envs(config)
        self.policy = kit.DeterministicPolicy.for_envs(self.envs.spec, config)
        network = self.policy.network
        if network.sizes:
            raise corral.InputError("TD3 needs a Box of actions. For discrete ones, use dqn or ppo.")
        network.noise.fill_(config.noise)
        self.critics = Critics(network.vision.outputs + self.envs.spec.action_width, config)
        self.replay = kit.ReplayBuffer(self.envs, config)
        self.learner = kit.Learner(
            self,
            self.loss,
            {"actor": network, "critics": self.critics},
            targets=["actor", "critics"],
            target_every=config.actor_delay,
            delays={"actor": config.actor_delay},
        )
        self.frozen_critics = self.learner.frozen("critics")
        self.collector = kit.TransitionCollector(self, self.envs, self.replay)
        self.evaluator = kit.EnvEvaluator(self)

    def step(self) -> dict[str, Any]:
        config = self.config
        with self.learner.training(config.minibatch_size):
            for _ in self.collector.rounds():
                lr = config.scheduled(config.lr, self.steps)
                updates = self.collector.collect()
                self.learner.fit_replay(self.replay, updates, lr)
        return {**self.collector.metrics(), **self.learner.replay_metrics(), "lr": lr}

    def loss(self, batch: Any) -> kit.Objective:
        network, targets = self.policy.network, self.learner.targets
        with torch.no_grad():
            next_features = targets["actor"].vision(batch.next_observations)
            noise = self.config.target_noise * torch.randn_like(batch.actions).clamp(-2.5, 2.5)
            next_actions = (targets["actor"].actor(next_features).tanh() + noise).clamp(-1, 1)
            next_values = targets["critics"](next_features, next_actions).amin(0)
        features = network.vision(batch.observations)
        values = self.critics(features, batch.actions)
        errors = values - (batch.rewards + batch.discounts * next_values)
        terms = {"value": batch.weights * errors.square()}
        if self.learner.is_due("actor"):
            features = features.detach()  # Only the critics' loss trains any convolutions.
            terms["policy"] = -self.frozen_critics(features, network.actor(features).tanh())[0]
        return kit.Objective(terms, {"q": values}, errors.abs().mean(0))
