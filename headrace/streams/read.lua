-- Returns up to ARGV[2] events from the log id ARGV[1] on, after 1 if the stream has ended, else 0.
-- KEYS: state, log, ids. Returns nil for an unknown stream.
local version, done = unpack(redis.call('HMGET', KEYS[1], 'v', 'done'))
if not version then return nil end
local reply = {done and 1 or 0}
for i, entry in ipairs(redis.call('XRANGE', KEYS[2], ARGV[1], '+', 'COUNT', ARGV[2])) do
  reply[i + 1] = entry[2][2]
end
return reply
