-- Stores new streams, each with its start event. Running it twice does no harm.
-- KEYS: state, log and ids of each stream.
-- ARGV: the TTL and the record version; then for each stream its channel, request and start event.
for k = 1, #KEYS, 3 do
  local state, log = KEYS[k], KEYS[k + 1]
  local channel, request, event = unpack(ARGV, k + 2, k + 4)
  if redis.call('EXISTS', state) == 0 then
    redis.call('HSET', state, 'v', ARGV[2], 'request', request, 'last', 0, 'text_length', 0)
    redis.call('XADD', log, '1-0', 'event', event)
    redis.call('EXPIRE', state, ARGV[1])
    redis.call('EXPIRE', log, ARGV[1])
    redis.call('PUBLISH', channel, event)
  end
end
