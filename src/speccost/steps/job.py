"""What a step that holds a device is given."""

from dataclasses import dataclass

from speccost.devices.leases import GpuNeed
from speccost.measuring.study import Study
from speccost.steps.request import Request


@dataclass(frozen=True)
class Job:
    request: Request
    study: Study
    block: int = 0
    allotted_gpus: int = 0

    @property
    def gpus(self) -> GpuNeed | None:
        """On a cluster, a job runs on what the scheduler gave it."""
        needed = self.study.sweeps[0].kind.gpus()
        return self.allotted_gpus if self.request.on_cluster and needed is not None else needed
