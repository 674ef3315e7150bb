"""The parts that a new control algorithm is built from. docs/extending.md describes each."""

from corral.control.collect.rollouts import RolloutCollector as RolloutCollector
from corral.control.collect.transitions import TransitionCollector as TransitionCollector
from corral.control.config.off_policy import OffPolicyConfig as OffPolicyConfig
from corral.control.config.on_policy import OnPolicyConfig as OnPolicyConfig
from corral.control.envs.training import make_envs as make_envs
from corral.control.evaluation import EnvEvaluator as EnvEvaluator
from corral.control.learn.learner import Learner as Learner
from corral.control.learn.learner import Objective as Objective
from corral.control.networks.mlp import build_network as build_network
from corral.control.policies.actor_critic import ActorCriticPolicy as ActorCriticPolicy
from corral.control.policies.deterministic import DeterministicPolicy as DeterministicPolicy
from corral.control.replay.buffer import ReplayBuffer as ReplayBuffer
from corral.core.schedule import Scheduled as Scheduled
