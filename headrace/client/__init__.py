"""The Python clients, and jobs."""

from headrace.client.asynchronous import AsyncClient
from headrace.client.blocking import Client, FanOut, Stream
from headrace.client.fan_out import AsyncFanOut
from headrace.client.jobs.job import Job, JobProgress
from headrace.client.stream import AsyncStream

__all__ = ["AsyncClient", "AsyncFanOut", "AsyncStream", "Client", "FanOut", "Job", "JobProgress", "Stream"]
