"""Answers a file's rows from inside the cluster. Submit it again to go on after an interruption.

ray job submit --working-dir examples -- python ray_job.py /data/in.jsonl /data/out.jsonl
"""

import sys

from headrace import Client, Job

with Job(sys.argv[1], sys.argv[2]) as job, Client("auto") as client:
    progress = job.run(client, {"max_tokens": 20})
print(progress)
sys.exit(progress.failed > 0)
