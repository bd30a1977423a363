"""What the actors of the reference and the reward model share."""

from typing import ClassVar, TypeVar

from cluster.worker import TorchWorker
from rloom.config.schema import IdlingRole

Idling = TypeVar("Idling", bound=IdlingRole)


class FrozenActor(TorchWorker):
    short_of_memory: ClassVar[bool] = False

    @classmethod
    def idling(cls) -> type["FrozenActor"]:
        """The kind that takes `offload: auto` as `idle`. It goes with the class, so it holds for any later worker."""
        return type(cls.__name__, (cls,), {"short_of_memory": True})

    def _settled(self, role: Idling) -> Idling:
        return role.model_copy(update={"offload": "idle"}) if self.short_of_memory else role
