"""Each model's load, and how many replicas that would fill. The autoscaler follows this."""

from collections import Counter, defaultdict

from headrace.protocol.cluster import ModelLoad, ReplicaStatus
from headrace.protocol.registry import MAIN_MODEL
from headrace.router.dispatcher import Dispatcher

_FULL = 0.8  # of the places, or of the KV cache
_WAIT_S = 5.0  # for which prompts may queue


def model_loads(dispatcher: Dispatcher) -> dict[str, ModelLoad]:
    roster, loads = dispatcher.roster, {}
    replicas, backlogs = defaultdict(list), Counter[str]()
    for member in roster.ready():
        replicas[member.status.model].append(member.status)
    for queue in dispatcher.queues.values():
        backlogs[queue.model] += queue.num_tokens
    infos = roster.models()
    for model in {MAIN_MODEL, *infos, *(key for key, each in dispatcher.counts.items() if each.num_open)}:
        counts = dispatcher.counts[model]
        loads[model] = ModelLoad(
            info=infos.get(model),
            queued=counts.num_open - counts.running.total(),
            open=counts.num_open,
            admitted=counts.num_admitted,
            places=roster.places[model],
            demand=demand(replicas[model], counts.num_open, backlogs[model], roster.max_num_seqs(model)),
            keys_in_use=tuple(counts.users),
        )
    return loads


def demand(replicas: list[ReplicaStatus], num_open: int, backlog_tokens: int, max_num_seqs: float) -> float:
    """`backlog_tokens` are the prompts that wait at the router."""
    by_places = num_open / (_FULL * max_num_seqs)
    if not replicas:
        return by_places
    queued = backlog_tokens + sum(each.unread_tokens for each in replicas)
    rate = max(each.prompt_tokens_per_s for each in replicas)
    wanted = backlog_tokens + sum(each.kv_used_tokens + each.waiting_tokens for each in replicas)
    by_cache = wanted / (_FULL * max(each.kv_cache_tokens for each in replicas))
    by_prefill = queued / (_WAIT_S * rate) if rate else 0
    return min(max(by_places, by_cache, by_prefill), num_open)  # a stream cannot use two
