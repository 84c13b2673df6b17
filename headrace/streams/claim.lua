-- Makes an attempt the stream's only writer, and returns what it needs to go on.
-- KEYS: state, log, ids. ARGV: the attempt token, the replica, the turn, the replica's present token, the TTL.
-- Returns nil for a stream that has ended, expired or had a later turn, and 1 if the present token still holds.
local version, request, last, text_length, done, owner, turn =
  unpack(redis.call('HMGET', KEYS[1], 'v', 'request', 'last', 'text_length', 'done', 'attempt', 'turn'))
if not version or done or tonumber(ARGV[3]) < tonumber(turn or 0) then return nil end
redis.call('HSET', KEYS[1], 'replica', ARGV[2], 'turn', ARGV[3])
if owner == ARGV[4] then return 1 end
redis.call('HSET', KEYS[1], 'attempt', ARGV[1])
for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, ARGV[5]) end
return {tonumber(version), request, tonumber(last), tonumber(text_length), redis.call('GET', KEYS[3]) or ''}
