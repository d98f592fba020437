"""ALOHA's two simulated tasks. It has no scripted expert: ACT's fails under MuJoCo 3."""

from diffpolicy.envs.aloha.env import Aloha
from diffpolicy.envs.aloha.replay import AlohaReplay

__all__ = ["Aloha", "AlohaReplay"]
