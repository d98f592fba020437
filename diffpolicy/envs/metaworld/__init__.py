"""Meta-World: its tasks and their scripted demonstrations."""

from diffpolicy.envs.metaworld.demos import MetaWorldExpert
from diffpolicy.envs.metaworld.env import ID
from diffpolicy.envs.metaworld.many import MetaWorldTasks
from diffpolicy.envs.metaworld.text import MetaWorldText

__all__ = ["ID", "MetaWorldExpert", "MetaWorldTasks", "MetaWorldText"]
