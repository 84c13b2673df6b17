from headrace import InvalidRequestError, Job, Result
from headrace.client.jobs import records
from headrace.protocol.events import Usage


def answer(job, failing=(), only=None):
    """Writes each row's prompt as its answer, last row first, as a job would with a cluster that echoes."""
    for row in reversed(list(job._input.rows())):
        if not job._output.is_done[row.number] and (only is None or row.number in only):
            result = Result("", text=row.fields["prompt"], finish_reason="eos", seed=7, usage=Usage(2, 3))
            outcome = InvalidRequestError("bad") if row.number in failing else [result]
            job._output.write(row.number, records.native(row, outcome))


def run(input, output, keep=(), **options):
    """Returns the number of rows that were kept."""
    with Job(input, output, keep=keep) as job:
        answer(job, **options)
    return job.progress.kept
