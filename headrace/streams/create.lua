-- Stores a request's streams, each with its start event and a lease. Returns 0 if they are there already.
-- KEYS: the leases; then state, log and ids of each stream.
-- ARGV: the TTL, the record version and a lease's length in ms; then for each stream its id, channel,
--       request and start event.
if redis.call('EXISTS', KEYS[2]) == 1 then return 0 end
local time = redis.call('TIME')
local expiry = string.format('%d', time[1] * 1000 + math.floor(time[2] / 1000) + ARGV[3])
local at = 4
for k = 2, #KEYS, 3 do
  local state, log = KEYS[k], KEYS[k + 1]
  local id, channel, request, event = unpack(ARGV, at, at + 3)
  if redis.call('EXISTS', state) == 0 then
    redis.call('HSET', state, 'v', ARGV[2], 'request', request, 'last', 0, 'text_length', 0)
    redis.call('XADD', log, '1-0', 'event', event)
    redis.call('EXPIRE', state, ARGV[1])
    redis.call('EXPIRE', log, ARGV[1])
    redis.call('ZADD', KEYS[1], expiry, id)
    redis.call('PUBLISH', channel, event)
  end
  at = at + 4
end
redis.call('EXPIRE', KEYS[1], ARGV[1])
return 1
