-- Makes the attempt token ARGV[1] the stream's only writer, and returns what it needs to go on.
-- KEYS: state, log, ids. Returns nil for a stream that has ended or expired.
local version, request, last, text_length, done =
  unpack(redis.call('HMGET', KEYS[1], 'v', 'request', 'last', 'text_length', 'done'))
if not version or done then return nil end
redis.call('HSET', KEYS[1], 'attempt', ARGV[1])
return {tonumber(version), request, tonumber(last), tonumber(text_length), redis.call('GET', KEYS[3]) or ''}
