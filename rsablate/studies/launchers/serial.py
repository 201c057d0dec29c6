"""One run at a time, in this process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rsablate.progress import RunProgress
from rsablate.runs.attempt import attempt_job
from rsablate.runs.job import Job, Launch, Placement
from rsablate.studies.plan import Plan
from rsablate.studies.request import Request


@contextmanager
def open_launcher(request: Request, plan: Plan, progress: RunProgress) -> Iterator[Launch]:
    placement = Placement(request.common.device, request.common.threads)

    def launch(jobs: Sequence[Job], failures: dict[str, str]) -> None:
        for job in jobs:
            if cause := attempt_job(job, placement, progress):
                failures[job.id] = cause

    yield launch
